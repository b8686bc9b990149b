"""Columns of lists, and lists of shards, give the result of the same matrix."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpukmeans
from gpukmeans.inputs.shards import Shards
from gpukmeans.inputs.tables import as_table
from tests.support.limits import least_limit

pandas, polars, pyarrow = map(pytest.importorskip, ["pandas", "polars", "pyarrow"])

X = np.random.default_rng(0).normal(size=(900, 4)).astype(np.float32)
LISTS = pyarrow.list_(pyarrow.float32())


def objects(rows):
    return pandas.Series([None if row is None else np.float32(row) for row in rows])


def in_dask(rows):
    import dask.dataframe

    with dask.config.set({"dataframe.convert-string": False}):
        return dask.dataframe.from_pandas(objects(rows), npartitions=3)


COLUMNS = {
    "pandas": objects,
    "pandas frame": lambda rows: objects(rows).to_frame("embedding"),
    "pandas on Arrow": lambda rows: pandas.Series(rows, dtype=pandas.ArrowDtype(LISTS)),
    "polars": lambda rows: polars.Series(rows, dtype=polars.List(polars.Float32)),
    "arrow slice": lambda rows: pyarrow.array([[1], *rows], LISTS)[1:],
    "arrow chunks": lambda rows: pyarrow.chunked_array([rows[:5], [], rows[5:]], LISTS),
    "dask": in_dask,
}


def assert_same(result, expected):
    assert_array_equal(result.centers, expected.centers, strict=True)
    assert_array_equal(result.labels, expected.labels)
    assert result.inertia == expected.inertia


@pytest.fixture(scope="module")
def expected():
    return gpukmeans.fit(X, 5, refine=0, seed=0)


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_list_column_is_the_matrix(kind, expected):
    column = COLUMNS[kind](X.tolist())
    assert_same(gpukmeans.fit(column, 5, refine=0, seed=0), expected)
    assert_array_equal(expected.predict(column), expected.labels)


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (None, "row 700 of X has no list"),
        ([1.0], "row 700 of X has 1 values, but the first row has 4"),
        ([1.0, None, 1.0, 1.0], "nan in row 700"),
    ],
)
def test_a_bad_list_is_named_by_its_row(kind, cell, message):
    rows = X.tolist()
    rows[700] = cell
    with pytest.raises(ValueError, match=message):
        gpukmeans.fit(COLUMNS[kind](rows), 5)


def test_contiguous_lists_are_not_copied():
    fixed = pyarrow.FixedSizeListArray.from_arrays(X.ravel(), 4)
    varying = pyarrow.ListArray.from_arrays(np.arange(0, X.size + 1, 4, np.int32), X.ravel())
    tensors = pyarrow.FixedShapeTensorArray.from_numpy_ndarray(X)
    for column in fixed, varying, tensors, polars.Series(fixed), polars.Series(varying):
        values = as_table(column[2:]).values
        assert np.shares_memory(values, X) and np.array_equal(values, X[2:])


def test_other_cells_and_columns_are_explained():
    with pytest.raises(TypeError, match=r"pass X\['embedding'\]"):
        gpukmeans.fit(pandas.DataFrame({"n": X[:, 0], "embedding": list(X)}), 2)
    with pytest.raises(TypeError, match="lists of lists"):
        gpukmeans.fit(pandas.Series(list(X.reshape(-1, 2, 2))), 2)
    with pytest.raises(ValueError, match="row 0 of X holds a value that is no number"):
        gpukmeans.fit(pyarrow.array([["1"], ["2"]]), 2)


def test_the_estimator_takes_a_list_column(expected):
    fitted = pytest.importorskip("gpukmeans.sklearn").KMeans(5, refine=0, random_state=0)
    assert_array_equal(fitted.fit(objects(X)).predict(objects(X)), expected.labels)


@pytest.mark.parametrize("scale", [None, "standard"])
def test_memory_maps_are_streamed_in_order(scale, tmp_path):
    paths = [tmp_path / f"{at}.npy" for at in range(5)]
    for path, shard in zip(paths, np.split(X, [0, 1, 350, 350]), strict=True):
        np.save(path, shard)
    maps = [np.load(path, mmap_mode="r") for path in paths]

    def fit(rows, limit=None):
        return gpukmeans.fit(rows, 5, scale=scale, refine=0, seed=0, memory_limit=limit)

    for limit in None, least_limit(lambda limit: fit(maps, limit)):
        assert_same(fit(maps, limit), fit(X))
    with pytest.raises(ValueError, match=r"X\[1\] has shape \(900, 3\), but X\[0\] has 4"):
        fit([X, X[:, :3]])


def test_shards_are_indexed_as_their_concatenation():
    pieces = [X[:0], X[:3].astype(np.float16), X[3:3], X[3:7], X[7:8], X[:0]]
    shards, whole = Shards(pieces), np.concatenate(pieces)
    spans = [slice(start, stop) for start in range(10) for stop in range(10)]
    for rows in *spans, np.array([7, 0, 3, 0]), np.array([], int):
        assert_array_equal(np.asarray(shards[rows]), whole[rows], strict=True)
    assert np.shares_memory(shards[4:6], X)
