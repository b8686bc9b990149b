"""Imports point downward and form no circle, and the algorithms see only the protocol."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import gpukmeans

PACKAGE = Path(gpukmeans.__file__).parent
FRONT_ENDS = ["cli", "__main__", "sklearn"]
SEAM = ["backends.common", "backends.datatypes", "backends.device", "backends.protocol"]
LAYERS = [  # from the bottom
    ["errors", "typing", "utils"],
    SEAM,
    ["memory"],
    ["backends"],
    ["backends.partitioned"],
    ["algorithms"],
    ["inputs"],
    ["placement", "storage"],
    ["prediction"],
    ["clustering", "summary"],
    ["metrics", "plot"],
    ["api"],
    FRONT_ENDS,
]
HEIGHTS = {name: height for height, layer in enumerate(LAYERS) for name in layer}
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
    if path != PACKAGE / "__init__.py"
}


def nodes(module):
    return ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8")))


def imports(module):
    """All imported names, also those inside functions and under `TYPE_CHECKING`."""
    for node in nodes(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    names = (name.partition(".")[2] for name in imports(module) if name.startswith("gpukmeans."))
    return {name if name in FILES else name.rpartition(".")[0] for name in names} - {""}


def is_within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def height(module):
    return HEIGHTS[max((name for name in HEIGHTS if is_within(module, name)), key=len)]


@pytest.mark.parametrize("module", FILES)
def test_imports_point_downward(module):
    for name in own_imports(module):
        assert height(name) <= height(module), name
        if is_within(module, *FRONT_ENDS):
            assert not is_within(name, "algorithms", "backends", "placement.selection"), name
        if is_within(module, "backends.cpu", "backends.cuda") and is_within(name, "backends"):
            device = ".".join(module.split(".")[:2])
            assert is_within(name, device, "backends.resident", "backends.reference", *SEAM), name
    for name in imports(module):
        assert name != "functools.cached_property", "use gpukmeans.utils.caching"
        if is_within(name, "llvmlite"):
            assert is_within(module, "backends.cpu.runtime", "backends.cuda.runtime"), name


def test_imports_form_no_circle():
    TopologicalSorter({module: own_imports(module) for module in FILES}).prepare()


@pytest.mark.parametrize("module", [m for m in FILES if is_within(m, "algorithms", "metrics")])
def test_algorithms_see_only_the_protocol(module):
    for name in own_imports(module):
        assert not is_within(name, "backends") or is_within(name, "backends.host", *SEAM), name
    for name in imports(module):
        assert not is_within(name, "numba", "cupy", "dask"), name
    for node in nodes(module):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
            assert not ast.unparse(node.args[1]).endswith(("Rows", "Assignment")), node.lineno
        if isinstance(node, ast.Attribute):  # `stored_values` and `is_sparse` say what is meant
            assert not ast.unparse(node).endswith("values.size"), node.lineno


def test_the_devices_have_the_same_folders():
    cpu, cuda = (
        {init.parent.name for init in (PACKAGE / "backends" / device).glob("*/__init__.py")}
        for device in ("cpu", "cuda")
    )
    assert cpu == cuda - {"checks"}


def test_the_public_names():
    classes = ["Birch", "Choice", "Clustering", "DeviceError", "Progress", "Summary"]
    fits = ["fit", "fit_batch", "fit_minibatch"]
    assert gpukmeans.__all__ == [*classes, "choose_k", *fits, "load", "seed_centers", "summarize"]
    reference = (Path(__file__).parents[2] / "docs/api.md").read_text(encoding="utf-8")
    for name in gpukmeans.__all__:
        assert getattr(gpukmeans, name).__doc__
        assert name in reference
