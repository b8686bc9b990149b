"""Every public name documents its parameters and its result, and has an example that runs."""

import dataclasses
import doctest
import inspect
import re

import pytest

import gpukmeans

pytest.importorskip("sklearn")
pyplot = pytest.importorskip("matplotlib.pyplot")


def public_objects():
    for module in gpukmeans, gpukmeans.metrics, gpukmeans.plot, gpukmeans.sklearn:
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            for member, method in inspect.getmembers(value) if inspect.isclass(value) else ():
                # Leave out what the estimators inherit from scikit-learn.
                owner = getattr(getattr(method, "fget", method), "__module__", None) or ""
                if owner.startswith("gpukmeans") and not member.startswith("_"):
                    yield f"{module.__name__}.{name}.{member}", method


PUBLIC = dict(public_objects())
CALLABLES = [name for name, value in PUBLIC.items() if callable(value)]


def entries(value, title):
    """The names that a numpydoc section lists."""
    section = re.search(rf"^{title}\n-+\n(.*?)(\n\n|\Z)", inspect.getdoc(value), re.M | re.S)
    lines = re.findall(r"^\S.*", section[1], re.M) if section else []
    return {name for line in lines for name in line.partition(" : ")[0].split(", ")}


def test_every_public_name_has_a_docstring():
    assert {"gpukmeans.Clustering.inertia", "gpukmeans.sklearn.KMeans.transform"} <= PUBLIC.keys()
    assert [name for name, value in PUBLIC.items() if not value.__doc__] == []


@pytest.mark.parametrize("name", [name for name in CALLABLES if name != "gpukmeans.DeviceError"])
def test_parameters_and_results_are_documented(name):
    value = PUBLIC[name]
    signature = inspect.signature(value)
    expected = {name for name in signature.parameters if name != "self" and name[0] != "_"}
    documented = entries(value, "Parameters")
    if dataclasses.is_dataclass(value) and not documented:  # a result, which users do not construct
        assert entries(value, "Attributes") >= expected
    else:
        assert documented == expected
    if not inspect.isclass(value) and signature.return_annotation not in (None, "None"):
        assert entries(value, "Returns")


@pytest.mark.parametrize("name", CALLABLES)
def test_the_example_runs_as_printed(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("agg")
    text = inspect.getdoc(PUBLIC[name]).partition("\nExamples\n--------\n")[2]
    test = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    outcome = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test)
    pyplot.close("all")
    assert outcome.attempted and not outcome.failed
