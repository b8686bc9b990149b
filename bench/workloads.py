"""The data that the benchmarks run on. None of it is stored in the repository."""

import gzip
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

FASHION_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
IDX_HEADER_BYTES = 16


@dataclass(frozen=True)
class Workload:
    name: str
    k: int
    load: Callable[[], np.ndarray]


def data_folder() -> Path:
    """The folder of public sets: `sets/NAME.npz` and `optima.json`."""
    if "GPUKMEANS_DATA" not in os.environ:
        raise FileNotFoundError("set GPUKMEANS_DATA to the folder that holds sets/*.npz")
    return Path(os.environ["GPUKMEANS_DATA"])


def public_set(name: str) -> dict[str, np.ndarray]:
    """`X` and, where the set has them, the true labels `y` and `centers`."""
    with np.load(data_folder() / "sets" / f"{name}.npz") as arrays:
        return dict(arrays)


def birch1() -> np.ndarray:
    return public_set("birch1")["X"].astype(np.float32)


def _photographs() -> np.ndarray:
    from sklearn.datasets import load_sample_images

    return np.stack(load_sample_images().images)


def pixels() -> np.ndarray:
    return _photographs().reshape(-1, 3).astype(np.float32)


def patches(count: int = 200_000, side: int = 4) -> np.ndarray:
    windows = np.lib.stride_tricks.sliding_window_view(_photographs(), (side, side), axis=(1, 2))
    rng = np.random.default_rng(0)
    corners = tuple(rng.integers(size, size=count) for size in windows.shape[:3])
    return windows[corners].reshape(count, -1).astype(np.float32)


@cache
def fashion() -> np.ndarray:
    files = [FASHION_FOLDER / f"{part}-images-idx3-ubyte.gz" for part in ("train", "t10k")]
    images = b"".join(gzip.decompress(file.read_bytes())[IDX_HEADER_BYTES:] for file in files)
    return np.frombuffer(images, np.uint8).reshape(-1, 784).astype(np.float32)


def _embeddings(model: str, tensor: str) -> np.ndarray:
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(model, "model.safetensors"), "numpy") as weights:
        return np.array(weights.get_tensor(tensor), np.float32)


def tokens() -> np.ndarray:
    model = "sentence-transformers/all-MiniLM-L6-v2"
    return _embeddings(model, "embeddings.word_embeddings.weight")


def multilingual_tokens() -> np.ndarray:
    model = "google-bert/bert-base-multilingual-cased"
    return _embeddings(model, "bert.embeddings.word_embeddings.weight")


WORKLOADS = (
    Workload("birch1", 100, birch1),
    Workload("pixels", 64, pixels),
    Workload("patches", 256, patches),
    Workload("fashion10", 10, fashion),
    Workload("fashion256", 256, fashion),
    Workload("tokens", 1024, tokens),
)


def _public(name: str) -> Callable[[], np.ndarray]:
    return lambda: public_set(name)["X"].astype(np.float32)


# More data of the same kinds, most of it smaller.
OTHER_WORKLOADS = (
    Workload("birch3", 100, _public("birch3")),
    Workload("skin", 25, _public("skin")),
    Workload("shuttle", 35, _public("shuttle")),
    Workload("letter", 30, _public("letter")),
    Workload("patches8", 128, lambda: patches(60_000, side=8)),
    Workload("glove", 200, _public("glove_twitter_25d")),
    Workload("sift", 64, _public("sift_5k")),
)
