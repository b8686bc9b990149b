import os

# Most test data is small, and would otherwise never reach a kernel. Child processes inherit this.
os.environ["GPUKMEANS_COMPILE"] = "always"
os.environ["MPLBACKEND"] = "agg"  # a desktop's default would open windows
