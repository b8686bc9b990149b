"""Imports point only downward, and the public names are the documented ones."""

import ast
from pathlib import Path

import pytest

import gpukmeans

PACKAGE = Path(gpukmeans.__file__).parent
FRONT_ENDS = {"cli", "__main__", "sklearn"}
LAYERS = [  # from the bottom
    {"caching", "errors", "files", "interrupts", "wording"},
    {"backends"},
    {"algorithms"},
    {"inputs", "options"},
    {"neighbours", "placement", "progress", "storage"},
    {"description", "prediction"},
    {"api", "batch", "clustering", "diagnosis", "metrics", "minibatch", "plot", "start", "summary"},
    FRONT_ENDS,
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}
SOURCES = sorted(
    p.relative_to(PACKAGE) for p in PACKAGE.rglob("*.py") if p != PACKAGE / "__init__.py"
)


def imports(source):
    for node in ast.walk(ast.parse((PACKAGE / source).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_imports_point_downward(source):
    home = source.parts[0].removesuffix(".py")
    for name in imports(source):
        top, *rest = name.split(".")
        if top == "gpukmeans" and rest and rest[0] in HEIGHT:
            assert HEIGHT[rest[0]] <= HEIGHT[home], name
            assert home not in FRONT_ENDS or rest[0] not in {
                "backends",
                "algorithms",
                "placement",
            }, name
        if home == "algorithms":
            assert top not in {"numba", "llvmlite", "cupy", "dask"}, name
            assert rest[:2] not in (["backends", "cpu"], ["backends", "cuda"]), name
        assert name != "functools.cached_property", "use gpukmeans.utils.caching"
        if top == "llvmlite":
            assert source.stem in {"simd", "host", "ptx", "ptx_matrix", "compiler"}, name


def test_the_public_names():
    classes = ["Birch", "Choice", "Clustering", "DeviceError", "Progress", "Summary"]
    fits = ["fit", "fit_batch", "fit_minibatch"]
    assert gpukmeans.__all__ == [*classes, "choose_k", *fits, "load", "seed_centers", "summarize"]
    reference = (Path(__file__).parents[2] / "docs/api.md").read_text(encoding="utf-8")
    for name in gpukmeans.__all__:
        assert getattr(gpukmeans, name).__doc__
        assert name in reference
