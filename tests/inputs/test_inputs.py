import gc
import pickle
import weakref
from decimal import Decimal

import numpy as np
import pytest

import gpukmeans
from gpukmeans.inputs.derived import Derived
from gpukmeans.inputs.tables import as_table

X = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
NAMES = "height", "weight", "age"


def fitted(data, **options):
    return gpukmeans.fit(data, 4, seed=0, refine=0, **options)


def assert_same(result, expected):
    np.testing.assert_array_equal(np.asarray(result.centers), expected.centers, strict=True)
    np.testing.assert_array_equal(np.asarray(result.labels), expected.labels, strict=True)


@pytest.fixture(
    params=["pandas.DataFrame", "polars.DataFrame", "pyarrow.table", "pyarrow.record_batch"]
)
def make_frame(request):
    library, name = request.param.split(".")
    return getattr(pytest.importorskip(library), name)


@pytest.fixture
def frame(make_frame):
    return make_frame(dict(zip(NAMES, X.T, strict=True)))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def test_a_frame_gives_the_result_of_its_array(frame):
    result = fitted(frame)
    assert_same(result, fitted(X))
    assert result.columns == NAMES
    assert type(result.labels) is type(result.predict(frame)) is np.ndarray


def test_columns_are_matched_by_name(make_frame, frame, tmp_path):
    shuffled, result = make_frame({NAMES[at]: X[:, at] for at in (2, 0, 1)}), fitted(frame)
    result.save(tmp_path / "model")
    for model in result, gpukmeans.load(tmp_path / "model"):
        np.testing.assert_array_equal(model.predict(shuffled), result.labels)
        np.testing.assert_array_equal(model.transform(shuffled), result.transform(X))
        assert_same(model.update(shuffled), result.update(X))
        assert model.update(X).columns == NAMES
    assert_same(fitted(frame, init=shuffled[:4]), fitted(X, init=X[:4]))


def test_other_columns_are_named(make_frame, frame):
    other = make_frame({"height": [1.0], "weight": [2.0], "year": [3.0]})
    with pytest.raises(ValueError, match="lacks 'age' and also has 'year'"):
        fitted(frame).predict(other)


def test_repeated_names_cannot_be_reordered():
    pandas = pytest.importorskip("pandas")
    result = fitted(pandas.DataFrame(X, columns=["a", "a", "b"]))
    assert (result.predict(pandas.DataFrame(X, columns=["a", "a", "b"])) == result.labels).all()
    with pytest.raises(ValueError, match="repeats 'a'"):
        result.predict(pandas.DataFrame(X, columns=["a", "b", "a"]))


@pytest.mark.parametrize(
    "values", [["x", "y"], ["1", "2"], np.array(["2020-01-01", "2020-01-02"], "datetime64[ms]")]
)
def test_a_column_that_is_not_numbers_is_named(make_frame, values):
    with pytest.raises(TypeError, match="column 'city' of X holds"):
        gpukmeans.fit(make_frame({"size": [1.0, 2.0], "city": values}), 1)


@pytest.mark.parametrize("values", [[1.5, None], [1, None], [True, None], [1.0, np.nan]])
def test_a_missing_value_is_named(make_frame, values):
    with pytest.raises(ValueError, match=r"column 'age' of X has a missing value .* in row 1"):
        gpukmeans.fit(make_frame({"size": [1.0, 2.0], "age": values}), 1)


def test_an_infinite_value_is_named(make_frame):
    with pytest.raises(ValueError, match="column 'age' of X holds -inf in row 0"):
        gpukmeans.fit(make_frame({"size": [1.0], "age": [-np.inf]}), 1)


def test_mixed_columns_lose_nothing(make_frame):
    columns = {
        "float32": np.float32([0.5, 1]),
        "whole": np.int32([2**24 + 1, 3]),
        "flag": [True, False],
        "money": [Decimal("0.1"), Decimal("2.5")],
    }
    result = gpukmeans.fit(make_frame(columns), 2, init="first")
    assert result.centers.tolist() == [[0.5, 2**24 + 1, 1, 0.1], [1, 3, 0, 2.5]]


@pytest.mark.parametrize("dtype", ["Int64", "Float32", "boolean", "Sparse[float64]"])
def test_the_dtypes_of_pandas(dtype):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": [2.0, 3.0], "b": pandas.Series([1, 0], dtype=dtype)})
    assert gpukmeans.fit(frame, 2, init="first").centers.tolist() == [[2, 1], [3, 0]]
    frame["b"] = pandas.Series([1, None], dtype=dtype)
    with pytest.raises(ValueError, match="column 'b' of X has a missing value"):
        gpukmeans.fit(frame, 2)
    frame["b"] = pandas.Categorical([1, 2])
    with pytest.raises(TypeError, match="column 'b' of X holds categorical"):
        gpukmeans.fit(frame, 2)


@pytest.mark.parametrize("dense", [[], ["c7"]])
def test_a_frame_of_sparse_columns_stays_sparse(dense):
    pandas, sparse = pytest.importorskip("pandas"), pytest.importorskip("scipy.sparse")
    matrix = sparse.random_array((200, 30), density=0.1, random_state=0).tocsr()
    frame = pandas.DataFrame(matrix.toarray()).add_prefix("c").astype(pandas.SparseDtype(float, 0))
    frame = frame.astype(dict.fromkeys(dense, float))
    assert as_table(frame).values.nnz == matrix.nnz
    result = fitted(frame)
    assert_same(result, fitted(matrix))
    np.testing.assert_array_equal(result.predict(frame.iloc[:, ::-1]), result.labels)
    frame["c3"] = pandas.arrays.SparseArray([0.0] * 199 + [np.nan], fill_value=0)
    with pytest.raises(ValueError, match=r"column 'c3' of X has a missing value .* in row 199"):
        fitted(frame)


def test_sparse_columns_that_omit_another_value():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": pandas.arrays.SparseArray([7, 1], fill_value=7)})
    assert gpukmeans.fit(frame, 2, init="first").centers.tolist() == [[7], [1]]


def test_unusual_pandas_frames():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(X, columns=pandas.MultiIndex.from_product([["x"], NAMES]), copy=False)
    assert np.shares_memory(as_table(frame).values, X)
    for each in frame, frame.astype(object), frame.astype("Float32"):
        result = fitted(each)
        np.testing.assert_array_equal(result.predict(each.iloc[:, ::-1]), result.labels)


def test_no_model_keeps_its_rows(make_frame):
    rows = np.random.default_rng(0).normal(size=(2, 5000))
    frame, kept = make_frame({"x": rows[0], "y": rows[1]}), weakref.ref(rows)
    models = [fitted(frame), gpukmeans.fit_batch([frame], 2)[0]]
    models += [models[0].update(frame), gpukmeans.fit_minibatch(frame, 2)]
    del rows, frame
    gc.collect()
    assert kept() is None and all(len(pickle.dumps(model)) < 25_000 for model in models)


def test_empty_frames_and_a_column_as_weights(make_frame, frame):
    with pytest.raises(ValueError, match="no rows"):
        fitted(frame[:0])
    with pytest.raises(ValueError, match="no columns"):
        fitted(make_frame({}))
    assert_same(
        fitted(frame, sample_weight=make_frame({"w": abs(X[:, 2])})["w"]),
        fitted(X, sample_weight=abs(X[:, 2])),
    )


def test_a_lazy_frame_says_what_to_do():
    polars = pytest.importorskip("polars")
    with pytest.raises(TypeError, match="collect"):
        gpukmeans.fit(polars.DataFrame(X).lazy(), 2)


def test_a_dask_frame_keeps_its_names():
    pandas, dask = (
        pytest.importorskip("pandas"),
        pytest.importorskip("dask.dataframe", exc_type=ImportError),
    )
    frame = dask.from_pandas(pandas.DataFrame(X, columns=NAMES), npartitions=3)
    result = fitted(frame)
    assert_same(result, fitted(X))
    np.testing.assert_array_equal(result.predict(frame[list(NAMES[::-1])]), result.labels)
    with pytest.raises(TypeError, match="column 'city'"):
        fitted(frame.assign(city="x"))


def test_torch_in_torch_out(torch):
    tensor = torch.tensor(X, requires_grad=True)
    assert as_table(tensor).values.ctypes.data == tensor.data_ptr()
    result = fitted(tensor, sample_weight=torch.full((60,), 2.0, requires_grad=True))
    answers = result.centers, result.labels, result.counts, *result.predict(tensor, True)
    assert all(isinstance(a, torch.Tensor) and not a.requires_grad for a in answers)
    result.centers.zero_()
    assert_same(result, fitted(X, sample_weight=np.full(60, 2)))
    assert isinstance(result.predict(X), np.ndarray)
    assert isinstance(gpukmeans.seed_centers(tensor, 2), torch.Tensor)
    assert isinstance(gpukmeans.fit_batch(tensor.reshape(2, 30, 3), 2)[1].labels, torch.Tensor)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2", "bool"])
def test_the_small_dtypes_of_torch(torch, dtype):
    tensor = torch.tensor(X.clip(0).T).to(getattr(torch, dtype)).T
    assert_same(fitted(tensor, init=tensor[:4]), fitted(tensor.float().numpy(), init="first"))


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_bfloat16_is_converted_within_the_memory_limit(library):
    xp = pytest.importorskip(library)
    bfloat16 = xp.asarray(np.tile(X, (3000, 8)), dtype=xp.bfloat16)
    values = as_table(bfloat16).values
    assert isinstance(values, Derived) and values.dtype == np.float32
    options = {"init": "first", "max_iter": 2, "sample_weight": abs(bfloat16[:, 0])}
    float32 = np.asarray(xp.asarray(bfloat16, dtype=xp.float32))
    assert_same(fitted(bfloat16, **options, memory_limit=4e6), fitted(float32, **options))


def test_bfloat16_in_numpy():
    bfloat16 = X.astype(pytest.importorskip("ml_dtypes").bfloat16)
    assert_same(
        fitted(bfloat16, init=bfloat16[:4]), fitted(bfloat16.astype(np.float32), init="first")
    )


def test_tensors_that_cannot_be_clustered(torch):
    with pytest.raises(TypeError, match="sparse tensor"):
        fitted(torch.tensor(X).to_sparse())
    with pytest.raises(TypeError, match="real numbers"):
        fitted(torch.tensor(X).to(torch.complex64))


def test_jax_in_jax_out(jax):
    array = jax.numpy.asarray(X)
    assert as_table(array).values.ctypes.data == array.unsafe_buffer_pointer()
    result = fitted(array)
    assert all(isinstance(a, jax.Array) for a in (result.centers, result.transform(array)))
    assert_same(result, fitted(X))
    bfloat16 = array.astype(jax.numpy.bfloat16)
    assert_same(fitted(bfloat16), fitted(np.asarray(bfloat16, np.float32)))


def test_jax_never_downcasts_a_result(jax):
    whole = (X * 1e8).astype(np.int32)
    result = fitted(jax.numpy.asarray(whole))
    assert isinstance(result.labels, jax.Array)
    assert_same(result, fitted(whole))


def test_long_doubles_count_as_float64():
    longs, expected = X.astype(np.longdouble), fitted(X.astype(np.float64), init="first")
    assert_same(fitted(longs, init=longs[:4]), expected)
    scaled = expected.with_columns(None, [[0, 0, 0], [1, 1, 1]])
    np.testing.assert_array_equal(scaled.predict(longs), expected.labels)


def test_a_scaled_model_takes_dask_rows_and_refuses_sparse_ones():
    dask, sparse = pytest.importorskip("dask.array"), pytest.importorskip("scipy.sparse")
    model = fitted(X).with_columns(None, [[1, 0, -1], [2, 3, 4]])
    labels = model.predict(dask.from_array(X, (25, 3)))
    np.testing.assert_array_equal(labels.compute(), model.predict(X))
    with pytest.raises(TypeError, match="dense rows only"):
        model.predict(sparse.csr_array(X))


def test_a_dask_frame_with_wrong_dtypes_is_never_truncated():
    pytest.importorskip("pyarrow")
    dd, pd = pytest.importorskip("dask.dataframe"), pytest.importorskip("pandas")

    whole = pd.DataFrame({"a": [0, 0, 9, 9]})
    int64, int8 = (
        dd.from_pandas(frame, npartitions=2).map_partitions(lambda part: part + 0.75, meta=frame)
        for frame in (whole, whole.astype(np.int8))
    )
    assert gpukmeans.fit(int64, 2, init="first").centers.tolist() == [[0.75], [9.75]]
    with pytest.raises(TypeError, match=r"column 'a' of X holds \d.75"):
        gpukmeans.fit(int8, 2)
