"""The promises of docs/exactness.md, docs/api.md and docs/sizes.md, as checks of one fit."""

import math
import pickle
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from array_api_compat import is_dask_array
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import issparse

import gpukmeans
from gpukmeans.algorithms.annealing import anneal
from gpukmeans.backends.cpu.assign import routing
from gpukmeans.inputs.origins import to_numpy
from gpukmeans.placement import selection
from tests.stress import cases
from tests.support import backends, oracle
from tests.support.limits import least_limit
from tests.support.transport import assert_cheapest

_TOLERANCE = 1e-9
_MOST_MEAN_ROWS = 3000  # the oracle's fractions are slow
_MOST_COLUMN_ROWS = 80  # and so is its optimum of one column
_MOST_COSTS = 20_000  # n × k, of a linear program


def _assert_same(found, expected):
    for name in "centers", "labels", "counts", "mass", "inertia", "history", "converged":
        assert_array_equal(getattr(found, name), getattr(expected, name), name, strict=True)


@contextmanager
def _without_screens():
    """Every distance is then taken in float64, in every pass."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "host_rows", backends.host_rows)
        patch.setattr(routing, "choose_screen", lambda *_, **__: routing.Screen.NONE)
        yield


class Trial:
    """A case, fitted on a target. Each public method is a check."""

    def __init__(self, case, convert, rng):
        self.case, self.rng = case, rng
        self._convert = lambda X: convert(X, rng)
        self.data = self._convert(case.X)
        self.result = self._fit(self.data)

    def _fit(self, data, **changes):
        options = self.case.options | {"threads": 1} | changes
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "X has only")
            result = gpukmeans.fit(data, self.case.k, **options).to_numpy()
        assert bool(caught) == (options["max_iter"] > 0 and not result.mass.all()), "warning"
        return result

    def _rounding(self):
        """The squared distance from a unit row to the centre that stands for it, at most."""
        return (4 * np.finfo(self.case.center_dtype).eps + 2.0**-50 * self.case.X.shape[1]) ** 2

    def _assert_describes(self, result, X, weights):
        centers, metric = result.centers, self.case.metric
        assert centers.dtype == self.case.center_dtype and np.isfinite(centers).all()
        assert result.labels.dtype == np.int32
        assert_array_equal(result.labels, oracle.labels(X, centers, metric), "labels")
        inertia = oracle.inertia(X, centers, weights, metric, result.labels)
        assert_allclose(result.inertia, inertia, _TOLERANCE, err_msg="inertia")
        if metric == "cosine":
            lengths = np.sqrt(oracle.squared_lengths(centers.astype(float)))
            assert_allclose(lengths, 1, 2 * math.sqrt(self._rounding()), err_msg="lengths")

    def _given_centers(self):
        start = self.case.X[self.rng.integers(len(self.case.X), size=self.case.k)]
        return {"init": start, "refine": 0, "sample": None, "max_iter": 6}

    def _other_rows(self, dtype):
        """Rows of the fit, rows halfway between two centres, and rows of another kind."""
        rng, case, centers = self.rng, self.case, self.result.centers
        count = int(rng.integers(1, len(case.X) // 3 + 2))
        halfway = centers[rng.integers(case.k, size=(2, count))].astype(float).mean(axis=0)
        strange = cases.rows(
            rng, cases.pick(rng, cases.KINDS), halfway.shape, np.float32, case.metric
        )
        found = np.concatenate([case.X[:count].astype(float), halfway, strange])
        found = found.clip(-np.finfo(dtype).max, np.finfo(dtype).max).astype(dtype)
        found[~found.any(axis=1), 0] = 1
        return found

    def _assert_distances(self, found, squares, data):
        with np.errstate(over="ignore"):
            expected, dtype = np.sqrt(squares).astype(found.dtype), np.finfo(found.dtype)
        tolerance = max(_TOLERANCE, dtype.eps), dtype.smallest_subnormal
        assert_allclose(found, expected, *(tolerance if issparse(data) else (0, 0)))

    def _takes_limits(self):
        """Whether the rows are one array on one device."""
        return not is_dask_array(self.data) and selection.host_rows is not backends.three_parts

    # For every case.

    def labels_and_inertia(self):
        result, case = self.result, self.case
        self._assert_describes(result, case.X, case.weights)
        assert_array_equal(result.counts, np.bincount(result.labels, minlength=case.k))
        assert_allclose(result.mass, np.bincount(result.labels, case.weights, case.k), _TOLERANCE)
        assert result.n_iter <= case.options["max_iter"]
        assert_array_equal(to_numpy(result.predict(self.data)), result.labels, "predict")

    def live_clusters(self):
        result, case = self.result, self.case
        if case.options["max_iter"] == 0:
            return
        points = oracle.points(case.X, case.metric)[case.weights > 0]
        labels = result.labels[case.weights > 0]
        slack = self._rounding() if case.metric == "cosine" else 0
        costs = oracle.squared_lengths(points - result.centers[labels])
        assert result.mass.all() or costs.max() <= slack, "a cluster is empty, with rows to spare"
        member = np.zeros(case.k, int)
        member[labels] = np.arange(len(labels))
        is_mixed = np.bincount(labels, (points != points[member[labels]]).any(axis=1), case.k) > 0
        assert (costs[~is_mixed[labels]] <= slack).all(), "equal rows are not their centre"

    # For some cases.

    def any_threads_and_memory(self):
        limit = least_limit(lambda limit: self._fit(self.data, memory_limit=limit))
        limit += int(self.case.X.nbytes * 4 * self.rng.random() ** 2)
        _assert_same(self._fit(self.data, threads=3, memory_limit=limit), self.result)

    def same_lloyd_everywhere(self):
        options = self._given_centers()
        with _without_screens():
            expected = self._fit(self.case.X, **options, device="cpu")
        found = self._fit(self.data, **options)
        for name in "centers", "labels", "history":
            assert_array_equal(getattr(found, name), getattr(expected, name), name)

    def same_fit_everywhere(self):
        if not issparse(self.data):
            with _without_screens():
                _assert_same(self.result, self._fit(self.case.X, device="cpu"))

    def a_step_gives_the_means(self):
        case, start = self.case, self.result.centers
        result = self._fit(self.data, init=start, max_iter=1, refine=0, sample=None)
        if not self.result.mass.all() or result.history[0].churn >= 1:
            return  # a centre may have been moved to an empty cluster
        cluster = self.rng.integers(case.k)
        members = (self.result.labels == cluster) & (case.weights > 0)
        points = oracle.points(case.X[members], case.metric)
        after = case.X[(result.labels == cluster) & (case.weights > 0)]
        if points.size > _MOST_MEAN_ROWS or (after == after[0]).all():
            return
        mean = oracle.mean(points, case.weights[members])
        if case.metric == "cosine":
            mean = oracle.points(mean[None], "cosine")[0] if mean.any() else start[cluster]
        dtype = np.finfo(case.center_dtype)
        ulps = 1 if case.metric == "euclidean" else 4 + len(mean)
        assert_allclose(result.centers[cluster], mean, ulps * dtype.eps, dtype.smallest_subnormal)

    def whole_weights_are_repeated_rows(self):
        X, options = self.case.X, self._given_centers()
        repeats = self.rng.integers(4, size=len(X))
        repeats[: self.case.k] += 1
        weighted = self._fit(self.data, **options, sample_weight=repeats)
        repeated = self._fit(self._convert(X.repeat(repeats, 0)), **options, sample_weight=None)
        assert_array_equal(weighted.centers, repeated.centers)
        assert_array_equal(weighted.mass, repeated.counts)
        assert_allclose(weighted.inertia, repeated.inertia, _TOLERANCE)

    def seeds_are_rows_of_positive_weight(self):
        case = self.case
        options = {name: case.options[name] for name in ("metric", "sample_weight", "seed")}
        options["init"] = cases.pick(self.rng, ["k-means++", "d2", "farthest", "random", "first"])
        seeds = to_numpy(gpukmeans.seed_centers(self.data, case.k, **options))
        unmoved = self._fit(self.data, **options, max_iter=0, n_init=1, sample=None)
        assert_array_equal(seeds, unmoved.centers, strict=True)
        nearest = oracle.distances(case.X[case.weights > 0], seeds[:64], case.metric).min(axis=0)
        assert nearest.max() <= (self._rounding() if case.metric == "cosine" else 0)

    def refining_never_loses(self):
        case = self.case
        is_solved = case.X.shape[1] == 1  # exactly, but only up to the rounding of the centres
        if not (
            case.options["sample"] or is_solved or anneal.suits_annealing(case.X.shape, case.k)
        ):
            assert self.result.inertia <= self._fit(self.data, refine=0).inertia

    def new_rows(self):
        result, X = self.result, self._other_rows(cases.pick(self.rng, cases.FLOATS))
        data, squares = self._convert(X), oracle.distances(X, result.centers, self.case.metric)
        labels, least = map(to_numpy, result.predict(data, return_distance=True))
        assert_array_equal(labels, squares.argmin(axis=1))
        distances = to_numpy(result.transform(data))
        assert distances.dtype == least.dtype == np.result_type(X, result.centers)
        self._assert_distances(distances, squares, data)
        self._assert_distances(least, squares.min(axis=1), data)

    def neighbours(self):
        result, X = self.result, self._other_rows(cases.pick(self.rng, cases.FLOATS))
        data, squares = self._convert(X), oracle.distances(X, result.centers, self.case.metric)
        order = squares.argsort(axis=1, kind="stable")
        m = int(min(self.case.k + 1, 100) ** self.rng.random())
        ids, distances = map(to_numpy, result.nearest_centers(data, m))
        assert_array_equal(ids[:, 0], order[:, 0], "the first is the label")
        assert (np.diff(np.sort(ids), axis=1) > 0).all(), "a centre comes twice"
        if not issparse(data):  # whose distances differ in their last digits, and so their order
            assert_array_equal(ids, order[:, :m], "nearest_centers")
        for own in ids, order[:, :m]:
            self._assert_distances(distances, np.take_along_axis(squares, own, axis=1), data)

        ids, distances = map(to_numpy, result.nearest_rows(data, m))
        squares[order[:, :1] != np.arange(self.case.k)] = np.inf
        squares = np.vstack([squares, np.full((m, self.case.k), np.inf)]).T
        order = squares.argsort(axis=1, kind="stable")[:, :m]
        if not issparse(data):
            is_padding = np.isinf(np.take_along_axis(squares, order, axis=1))
            assert_array_equal(ids, np.where(is_padding, -1, order), "nearest_rows")
        for own in ids, order:
            self._assert_distances(distances, np.take_along_axis(squares, own, axis=1), data)

    def a_limited_fit_is_cheapest(self):
        if not self._takes_limits():
            return
        case, k = self.case, min(self.case.k, math.isqrt(_MOST_COSTS))
        ids = np.sort(self.rng.permutation(len(case.X))[: _MOST_COSTS // k])
        ids[0] = ids[0] if case.weights[ids].max() >= 1e-100 else case.weights.argmax()
        X, weights, options = case.X[ids], case.weights[ids], case.options.copy()
        options["sample_weight"] = None if options["sample_weight"] is None else weights
        options["init"] = (
            options["init"] if isinstance(options["init"], str) else options["init"][:k]
        )
        limits, *sizes = cases.size_limits(self.rng, len(X), k)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X has only")
            result = gpukmeans.fit(self._convert(X), k, **options, **limits).to_numpy()
        costs = oracle.distances(X, result.centers, case.metric) * weights[:, None]
        assert_cheapest(costs, result.labels, *sizes)
        assert_allclose(result.inertia, costs[range(len(X)), result.labels].sum(), _TOLERANCE)
        assert_array_equal(result.counts, np.bincount(result.labels, minlength=k))
        assert result.n_iter <= options["max_iter"]

    def limited_labels_are_cheapest(self):
        if not self._takes_limits():
            return
        case, X = self.case, self._other_rows(cases.pick(self.rng, cases.FLOATS))
        X = self.rng.permutation(X if self.rng.random() < 0.5 else case.X)
        X = X[: max(1, _MOST_COSTS // case.k)]
        limits, *sizes = cases.size_limits(self.rng, len(X), case.k)
        labels = to_numpy(self.result.predict(self._convert(X), **limits))
        assert_cheapest(oracle.distances(X, self.result.centers, case.metric), labels, *sizes)

    def one_column_is_optimal(self):
        ids = np.argsort(-self.case.weights, kind="stable")[:_MOST_COLUMN_ROWS]
        X, weights = self.case.X[ids, :1].astype(float), self.case.weights[ids]
        k = min(self.case.k, len(X))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X has only")
            result = gpukmeans.fit(self._convert(X), k, sample_weight=weights).to_numpy()
        rounding = result.mass @ np.spacing(result.centers[:, 0]) ** 2
        assert (
            result.inertia
            <= oracle.least_inertia(X[:, 0], k, weights) * (1 + _TOLERANCE) + rounding
        )

    def one_model_on_unlike_batches(self):
        rng, result = self.rng, self.result
        pools = [self.case.X, *map(self._other_rows, cases.FLOATS)]
        sizes = [int((len(self.case.X) + 4) ** share) for share in rng.random(8)]
        batches = [rng.choice(cases.pick(rng, pools), size) for size in sizes]
        with ThreadPoolExecutor(3) as pool:
            each = pool.map if self.case.options["seed"] % 2 and result.device == "cpu" else map
            found = list(each(result.predict, list(map(self._convert, batches))))
        for X, labels in zip(batches, found, strict=True):
            assert_array_equal(to_numpy(labels), oracle.labels(X, result.centers, self.case.metric))

    def a_bad_value_is_located(self):
        rng, X = self.rng, self.case.X
        X = X[: int(len(X) ** rng.random()) if rng.random() < 0.3 else None]
        X = X.astype(X.dtype if X.dtype.kind == "f" else np.float32)
        row, column = rng.integers(X.shape)
        X[row, column] = cases.pick(rng, [np.nan, np.inf, -np.inf, 2e120][: 3 + (X.itemsize > 4)])
        result, data = self.result, self._convert(X)
        for job in result.predict, result.transform, result.update, lambda X: gpukmeans.fit(X, 1):
            with pytest.raises(ValueError, match=f"row {row}, column {column};"):
                to_numpy(job(data))

    def an_update_gives_running_means(self):
        old, case = self.result, self.case
        X = case.X[self.rng.integers(len(case.X), size=self.rng.integers(1, len(case.X) + 1))]
        weights = self.rng.random(len(X)) * case.weights.max()
        new = old.update(self._convert(X), sample_weight=weights).to_numpy()
        self._assert_describes(new, X, weights)
        owners = oracle.labels(X, old.centers, case.metric)
        assert_array_equal(new.counts, old.counts + np.bincount(owners, minlength=case.k))
        won = np.bincount(owners, weights, case.k)
        assert_allclose(new.mass, old.mass + won, _TOLERANCE)
        assert_array_equal(new.centers[won == 0], old.centers[won == 0])
        if case.metric == "euclidean":
            terms = np.concatenate([old.centers * old.mass[:, None], X * weights[:, None]])
            sums, sizes = np.zeros((2, *old.centers.shape))
            np.add.at(sums, np.r_[: case.k, owners], terms)
            np.add.at(sizes, np.r_[: case.k, owners], np.abs(terms))
            errors = np.abs(new.centers * new.mass[:, None] - sums)
            dtype = np.finfo(case.center_dtype)
            floor = float(dtype.smallest_subnormal) * new.mass[:, None]
            assert (errors <= max(_TOLERANCE, dtype.eps) * sizes + floor).all(), "running means"

    def a_batch_equals_single_fits(self):
        problems = [self.data, self._convert(self.case.X[::-1])]
        if isinstance(self.data, np.ndarray) and self.rng.random() < 0.7:
            problems = np.stack([self.case.X, self.case.X[::-1]])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X has only")
            first, second = gpukmeans.fit_batch(problems, self.case.k, **self.case.options)
        _assert_same(first.to_numpy(), self.result)
        _assert_same(second.to_numpy(), self._fit(problems[1], seed=second.seed))

    def mini_batches(self):
        case = self.case
        options = {name: case.options[name] for name in ("init", "metric", "sample_weight", "seed")}
        size = int(self.rng.integers(len(case.X) // 8, len(case.X))) + 1
        result = gpukmeans.fit_minibatch(self.data, case.k, batch_size=size, max_iter=2, **options)
        self._assert_describes(result.to_numpy(), case.X, case.weights)

    def a_saved_model_is_the_same(self):
        with tempfile.TemporaryDirectory() as folder:
            self.result.save(Path(folder, "model"))
            _assert_same(gpukmeans.load(Path(folder, "model")), self.result)
        _assert_same(pickle.loads(pickle.dumps(self.result)), self.result)


ALWAYS = "labels_and_inertia", "live_clusters"
SOMETIMES = [name for name in vars(Trial) if not name.startswith("_") and name not in ALWAYS]
