import os

# Most test data is small, and would otherwise never reach a kernel. Child processes inherit this.
os.environ["GPUKMEANS_COMPILE"] = "always"
