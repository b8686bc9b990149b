"""Download the wheels that an offline GPU machine lacks, into `.whl/`.

The machine is taken to have x86-64 Linux, Python 3.12, CUDA 13.0 with nvcc, CuPy, numba-cuda,
PyTorch, Triton, scikit-learn, pytest and hypothesis. There, run:

    pip install --no-index --no-deps .whl/*.whl
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
LIMIT_BYTES = 64 << 20  # for the wheels and the repository's files together

_NEEDED = ["array-api-compat", "array-api-strict"]
_PEERS = ["flashlib==0.4.0", "faiss-cpu==1.16.1"]
_DASK = ["dask", "distributed", "locket", "partd", "tblib", "tornado", "zict"]
_PLATFORMS = "manylinux_2_28", "manylinux_2_17", "manylinux2014", "manylinux2010", "manylinux1"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.hardware.gather", description=__doc__)
    parser.add_argument("more", nargs="*", help="other packages that the machine lacks")
    parser.add_argument("--no-peers", action="store_true", help="leave out flashlib and e-means")
    arguments = parser.parse_args()
    packages = [*_NEEDED, *_DASK, *([] if arguments.no_peers else _PEERS), *arguments.more]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", *packages]
    command += ["--only-binary=:all:", "--python-version=3.12"]
    command += [f"--platform={platform}_x86_64" for platform in _PLATFORMS]
    folder = ROOT / ".whl"
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as fresh:
        subprocess.run([*command, "--dest", fresh], check=True)
        for old in folder.glob("*.whl"):  # two versions of one package would stop the install
            old.unlink()
        for wheel in Path(fresh).iterdir():
            wheel.rename(folder / wheel.name)
    (folder / ".gitignore").write_text("*\n", "utf-8")

    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    files = [*folder.iterdir(), *(ROOT / name for name in names)]
    size = sum(file.stat().st_size for file in files if file.is_file())
    print(f"{folder} and the repository hold {size / 2**20:.1f} MiB of {LIMIT_BYTES >> 20}")
    return size > LIMIT_BYTES


if __name__ == "__main__":
    sys.exit(main())
