import io
import json
import zipfile

import numpy as np
import pytest

import gpukmeans
from tests.support.processes import FULL_DISK, ROOT, needs_posix, python

X = np.random.default_rng(0).normal(size=(12, 2)).astype(np.float32)
MEMBERS = [
    name for name, value in vars(gpukmeans.Clustering).items() if isinstance(value, property)
]


@pytest.fixture
def model():
    result = gpukmeans.fit(X, 3, metric="cosine", sample_weight=np.arange(12) / 7, seed=2**70)
    return result.with_columns(["größe", 'a"b'], [[0.1, 0.2], [3, 4]])


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "model")
    return tmp_path / "model"


def assert_same(loaded, model):
    for name in MEMBERS:
        got, expected = getattr(loaded, name), getattr(model, name)
        assert type(got) is type(expected)
        np.testing.assert_array_equal(got, expected, err_msg=name, strict=True)


def rewrite(path, **changes):
    with np.load(path) as stored:
        entries = dict(stored)
    details = json.loads(str(entries["details"])) | changes.pop("details", {})
    with path.open("wb") as file:
        np.savez(file, **entries | changes | {"details": json.dumps(details)})


def test_every_member_survives(model, path):
    assert_same(gpukmeans.load(str(path)), model)
    assert [file.name for file in path.parent.iterdir()] == ["model"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: gpukmeans.Clustering.from_centers(X),
        lambda: gpukmeans.Clustering.from_centers(X).with_columns(["a", "a"]),
        lambda: gpukmeans.fit(X, 2, sample_weight=np.full(12, 1e45)),
        lambda: gpukmeans.fit(X, 2).update(X, compute_labels=False),
        lambda: gpukmeans.fit_minibatch(X, 2, batch_size=4),
    ],
)
def test_other_kinds_of_model_survive(make, path):
    model = make()
    model.save(path)
    assert_same(gpukmeans.load(path), model)


def test_a_file_in_the_other_byte_order_is_the_same_model(model, path):
    with np.load(path) as stored:
        swapped = {name: a.astype(a.dtype.newbyteorder()) for name, a in stored.items() if a.ndim}
    rewrite(path, **swapped)
    assert_same(gpukmeans.load(path), model)


def test_a_truncated_file_is_refused(path):
    whole = path.read_bytes()
    for size in range(0, len(whole), 37):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="not a whole gpukmeans model"):
            gpukmeans.load(path)


def test_a_damaged_byte_never_gives_another_model(model, path):
    whole, refused = path.read_bytes(), 0
    for position in range(0, len(whole), 3):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        try:
            loaded = gpukmeans.load(path)
        except ValueError:
            refused += 1
        else:
            assert_same(loaded, model)
    assert refused > len(whole) / 6


@pytest.mark.parametrize("write", [np.save, np.savez, np.savetxt])
def test_a_foreign_file_is_refused(path, write):
    with path.open("wb") as file:
        write(file, X)
    with pytest.raises(ValueError, match="not a whole gpukmeans model"):
        gpukmeans.load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gpukmeans_format": 2}, "format 2.*upgrade"),
        ({"centers": X[:3].astype(object)}, "pickle"),
        ({"centers": np.full((3, 2), np.nan)}, "centers holds nan"),
        ({"counts": np.arange(4, dtype=np.int64)}, "shape"),
        ({"labels": np.arange(12, dtype=np.int32)}, "labels"),
        ({"labels": np.full(12, 0.5)}, "float64.*int32"),
        ({"scaling": np.zeros((2, 2))}, "nonzero scales"),
        ({"details": {"metric": "manhattan"}}, "metric"),
        ({"gpukmeans_format": 0}, "no format 0"),
        ({"gpukmeans_format": np.inf}, "infinity"),
        ({"counts": np.int64([14, -1, -1])}, "counts cannot be -1"),
        ({"details": {"inertia": "x"}}, "inertia is of the wrong type"),
        ({"details": {"inertia": np.nan}}, "inertia cannot be nan"),
        ({"details": {"seed": -1}}, "seed"),
        ({"details": {"converged": "no"}}, "converged"),
        ({"details": {"device": 0}}, "device"),
        ({"details": {"columns": "ab"}}, "columns"),
        ({"details": {"columns": [1, 2]}}, "must be text"),
        ({"details": {"missing": "NA"}}, "missing"),
        ({"details": {"history": [[10**400, 0]]}}, "too large"),
        ({"details": {"labels": [0]}}, "details must be"),
        ({"details": {"arrays": ["details"]}}, "arrays must be"),
    ],
)
def test_an_altered_file_is_refused(path, changes, message):
    rewrite(path, **changes)
    with pytest.raises(ValueError, match=message):
        gpukmeans.load(path)


@pytest.mark.parametrize("entry", ["centers", "labels", "details", "gpukmeans_format"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((10**12, 2), "f8"), ((10**30,), "i4"), ((10**12,), "S0")]
)
def test_a_huge_declared_shape_is_refused(path, entry, shape, dtype):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(huge := io.BytesIO(), header)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (entries | {f"{entry}.npy": huge.getvalue()}).items():
            archive.writestr(name, content)
    with pytest.raises(ValueError, match="does not hold the shape"):
        gpukmeans.load(path)


@needs_posix
def test_a_full_disk_is_named_and_destroys_nothing(model, path):
    code = f"""
import gpukmeans
model = gpukmeans.Clustering.from_centers([[1.0] * 500])
try:
    model.save({str(path)!r})
except OSError as error:
    print(error.filename)
"""
    assert python(FULL_DISK + code).strip() == str(path)
    assert_same(gpukmeans.load(path), model)
    assert list(path.parent.iterdir()) == [path]


def test_the_entries_are_the_documented_ones(path):
    reference = (
        (ROOT / "docs/api.md").read_text(encoding="utf-8").partition("### The model file")[2]
    )
    with np.load(path) as stored:
        for name in [*stored, *json.loads(str(stored["details"]))]:
            assert f"`{name}`" in reference


def test_missing_paths_are_named(model, tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        gpukmeans.load(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        model.save(tmp_path / "nowhere" / "model")
