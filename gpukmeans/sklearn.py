"""scikit-learn's `KMeans` and `MiniBatchKMeans`. docs/migrating.md lists the differences."""

import inspect
import math
import warnings
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np

import gpukmeans
from gpukmeans.inputs import (
    is_a,
    is_frame,
    list_column,
    names_of,
    read_frame,
    read_lists,
    refuse_lazy_frame,
)
from gpukmeans.inputs.options import seed_number

try:
    from sklearn.base import (
        BaseEstimator,
        ClassNamePrefixFeaturesOutMixin,
        ClusterMixin,
        TransformerMixin,
    )
except ImportError as error:
    raise ImportError("gpukmeans.sklearn needs scikit-learn: install the sklearn extra") from error
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import assert_all_finite, check_array, check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["KMeans", "MiniBatchKMeans"]

_DEFAULT_TOL = inspect.signature(gpukmeans.fit).parameters["tol"].default
_COUNT = Interval(Integral, 1, None, closed="left")
_NATURAL = Interval(Integral, 0, None, closed="left")
_SHARE = Interval(Real, 0, 1, closed="both")
_DLPACK_CPU = 1
# Outside the estimators, which `predict` must not change.
_MODELS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _is_for_gpukmeans(X: Any) -> bool:
    """Whether `X` is a frame or another library's array: scikit-learn's check would copy it."""
    marks = "__dlpack__", "__dask_graph__"
    return not isinstance(X, np.ndarray) and (is_frame(X) or any(hasattr(X, m) for m in marks))


def _stays_in_place(X: Any) -> bool:
    """Whether results for each row stay on a GPU or in Dask. All others are NumPy."""
    if hasattr(X, "__dlpack_device__"):
        return X.__dlpack_device__()[0] != _DLPACK_CPU
    return hasattr(X, "__dask_graph__")


def _weights(sample_weight: Any, X: Any) -> Any:
    return np.full(X.shape[0], sample_weight) if isinstance(sample_weight, Real) else sample_weight


class _Estimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """The fitted state is NumPy arrays only, and `cluster_centers_` may be assigned to."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_clusters": [_COUNT],
        "init": [
            StrOptions({"auto", "k-means++", "random", "d2", "farthest", "first", "birch"}),
            callable,
            "array-like",
            gpukmeans.Birch,
        ],
        "n_init": [StrOptions({"auto"}), _COUNT],
        "max_iter": [_COUNT],
        "tol": [_SHARE],
        "verbose": ["verbose"],
        "random_state": ["random_state", np.random.Generator],
        "device": [str],
        "metric": [StrOptions({"euclidean", "cosine"})],
    }
    _RANDOM_STARTS: ClassVar[int]
    metric = "euclidean"  # for a pickle that holds none

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fit, and give each row's nearest centre."""
        self.fit(X, sample_weight=sample_weight)
        return self.labels_ if hasattr(self, "labels_") else self.predict(X)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, and give the distances from each row to every centre."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: Any) -> Any:
        """Each row's nearest centre."""
        return self._per_row(gpukmeans.Clustering.predict, X)

    def transform(self, X: Any) -> Any:
        """The distances from each row to every centre."""
        return self._per_row(gpukmeans.Clustering.transform, X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the inertia of `X`."""
        check_is_fitted(self)
        X = self._checked(X, reset=False)
        weights = _weights(sample_weight, X)
        return -self._call(
            gpukmeans.metrics.inertia,
            X,
            self.cluster_centers_,
            sample_weight=weights,
            metric=self.metric,
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "cluster_centers_")

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _checked(self, X: Any, reset: bool) -> Any:
        if not reset and self._is_plain_match(X):
            return X  # scikit-learn's check takes longer than labelling a thousand rows
        if (lists := list_column(X)) is not None:
            X = read_lists(lists, "X")
        refuse_lazy_frame(X, "X")
        if reset:
            self._columns = names_of(X) if is_frame(X) else ()
        if _is_for_gpukmeans(X):
            X = _with_known_shape(X) if hasattr(X, "__dask_graph__") else X
            X = validate_data(self, X, reset=reset, skip_check_array=True)
            return self._values_of(X, "X") if is_frame(X) else X
        return validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)

    def _values_of(self, frame: Any, name: str) -> Any:
        """In the order of the fit. scikit-learn notices another order of text names only."""
        wanted = tuple(map(str, getattr(self, "_columns", ())))
        is_unchecked = is_a(frame, "pyarrow", "RecordBatch")  # scikit-learn sees no names in it
        by_name = wanted and (is_unchecked or sorted(names_of(frame)) == sorted(wanted))
        return read_frame(frame, name, wanted if by_name else None, categories=True)[0]

    def _is_plain_match(self, X: Any) -> bool:
        is_plain = type(X) is np.ndarray and X.dtype.kind == "f" and X.size > 0
        has_names = hasattr(self, "feature_names_in_")
        return is_plain and not has_names and X.shape[1:] == (getattr(self, "n_features_in_", 0),)

    def _call(self, function: Callable[..., Any], X: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return function(X, *arguments, device=self.device, **options)
        except ValueError:
            # The library finds NaN in a scan that it makes anyway; callers expect these words.
            if not _is_for_gpukmeans(X):
                assert_all_finite(X, input_name="X")
            raise

    def _per_row(self, method: Callable[..., Any], X: Any) -> Any:
        check_is_fitted(self)
        X = self._checked(X, reset=False)
        answer = self._call(method.__get__(self._model()), X)
        return answer if _stays_in_place(X) else np.asarray(answer)

    def _model(self) -> gpukmeans.Clustering:
        """The same one for as long as the centres are, since it keeps them encoded."""
        centers, (seen, model) = self.cluster_centers_, _MODELS.get(self, (None, None))
        is_plain = type(centers) is np.ndarray
        is_alike = is_plain and model and model.metric == self.metric
        if is_alike and seen.dtype == centers.dtype and np.array_equal(seen, centers):
            return model
        model = gpukmeans.Clustering.from_centers(centers, metric=self.metric)
        if is_plain:
            _MODELS[self] = centers.copy(), model
        return model

    def _begin(self, X: Any) -> Any:
        """Check the parameters and a first `X`."""
        self._validate_params()
        X = self._checked(X, reset=True)
        if len(X.shape) == 2 and X.shape[0] < self.n_clusters:
            raise ValueError(f"n_samples={X.shape[0]} should be >= n_clusters={self.n_clusters}.")
        is_random = callable(self.init) or (isinstance(self.init, str) and self.init == "random")
        self._n_init = self.n_init
        if self.n_init == "auto":
            self._n_init = self._RANDOM_STARTS if is_random else 1
        if self._n_init > 1 and self._has_given_centers():
            _warn(
                "Explicit initial center position passed: performing only one init in "
                f"{type(self).__name__} instead of n_init={self._n_init}."
            )
            self._n_init = 1
        return X

    def _has_given_centers(self) -> bool:
        return not (isinstance(self.init, str | gpukmeans.Birch) or callable(self.init))

    def _generator(self) -> Any:
        is_modern = isinstance(self.random_state, np.random.Generator)
        return self.random_state if is_modern else check_random_state(self.random_state)

    def _seed(self) -> Any:
        """An integer `random_state` gives the result of `gpukmeans.fit` with that `seed`."""
        if isinstance(self.random_state, Integral | np.random.Generator):
            return self.random_state
        return int(self._generator().randint(1 << 62, dtype=np.int64))

    def _best(self, fit: Callable[..., Any], X: Any, **options: Any) -> Any:
        """The result of least inertia, from the `n_init` starts."""
        inits, n_init = [self.init], self._n_init
        if callable(self.init):
            generator = self._generator()
            inits = [self.init(X, self.n_clusters, random_state=generator) for _ in range(n_init)]
            n_init = 1
        options |= {"n_init": n_init, "seed": self._seed(), "metric": self.metric}
        options["progress"] = _report if self.verbose else False
        results = (
            self._call(fit, X, self.n_clusters, init=self._matching(init), **options)
            for init in inits
        )
        return min(results, key=lambda result: result.inertia).to_numpy()

    def _matching(self, init: Any) -> Any:
        if isinstance(init, str | gpukmeans.Birch):
            return init
        if is_frame(init):
            init = read_frame(init, "init", self._columns or None, categories=True)[0]
        elif not _is_for_gpukmeans(init):
            init = check_array(init, accept_sparse=True, input_name="init")
        shape, start = tuple(init.shape), f"The shape of the initial centers {tuple(init.shape)}"
        if shape[0] != self.n_clusters:
            raise ValueError(f"{start} does not match the number of clusters {self.n_clusters}.")
        if shape[1:] != (self.n_features_in_,):
            raise ValueError(
                f"{start} does not match the number of features of the data {self.n_features_in_}."
            )
        return init

    def _keep(self, result: Any, X: Any) -> None:
        self.cluster_centers_, labels = result.centers, result.labels
        if isinstance(getattr(X, "dtype", None), np.dtype) and X.dtype != np.float32:
            self.cluster_centers_ = self.cluster_centers_.astype(np.float64, copy=False)
        if result.inertia is not None:
            self.inertia_ = result.inertia
        if labels is None:
            self.__dict__.pop("labels_", None)
        else:
            self.labels_ = labels


class KMeans(_Estimator):
    """K-means clustering, with the parameters and attributes of `sklearn.cluster.KMeans`.

    Parameters
    ----------
    tol : stop once no cluster gains or loses more than this share of its weight.
    device : "auto", "cpu", "cuda" or "cuda:N".
    metric : "euclidean" or "cosine".
    refine : effort beyond plain Lloyd, which is 0. "auto" suits the job, and is 0 when `init` is an
        array or a callable.
    min_size, max_size, balanced : limits on the rows in a cluster, as in `gpukmeans.fit`. They hold
        for `labels_` and `fit_predict`; `predict` gives the nearest centres.
    copy_x, algorithm : accepted, and without effect. `X` is never changed.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = _Estimator._parameter_constraints | {
        "copy_x": ["boolean"],
        "algorithm": [StrOptions({"lloyd", "elkan"})],
        "refine": [StrOptions({"auto"}), _NATURAL],
        "min_size": [_NATURAL, "array-like", None],
        "max_size": [_NATURAL, "array-like", None],
        "balanced": ["boolean"],
    }
    _RANDOM_STARTS = 10
    # Pickles of version 0.1.0 do not hold these.
    min_size: Any = None
    max_size: Any = None
    balanced: bool = False

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "auto",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = _DEFAULT_TOL,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        device: str = "auto",
        metric: str = "euclidean",
        refine: int | str = "auto",
        min_size: Any = None,
        max_size: Any = None,
        balanced: bool = False,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.device = device
        self.metric = metric
        self.refine = refine
        self.min_size = min_size
        self.max_size = max_size
        self.balanced = balanced

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of `X`. `y` is ignored."""
        X = self._begin(X)
        if self.algorithm == "elkan" and self.n_clusters == 1:
            _warn("algorithm='elkan' doesn't make sense for a single cluster.")
        result = self._best(
            inspect.unwrap(gpukmeans.fit),  # without its warning: callers expect the one below
            X,
            refine=self.refine,
            min_size=self.min_size,
            max_size=self.max_size,
            balanced=self.balanced,
            max_iter=self.max_iter,
            tol=self.tol,
            sample_weight=_weights(sample_weight, X),
        )
        if (found := np.count_nonzero(result.mass)) < self.n_clusters:
            _warn(
                f"Number of distinct clusters ({found}) found smaller than n_clusters "
                f"({self.n_clusters}). Possibly due to duplicate points in X.",
                ConvergenceWarning,
            )
        self._keep(result, X)
        # scikit-learn counts assignments, unless the first update changes nothing.
        is_still = result.n_iter == 1 and _equals(self.init, self.cluster_centers_)
        self.n_iter_ = min(result.n_iter + (not is_still), self.max_iter)
        return self


class MiniBatchKMeans(_Estimator):
    """Mini-batch k-means, with the parameters and attributes of `sklearn.cluster.MiniBatchKMeans`.

    Parameters
    ----------
    device : "auto", "cpu", "cuda" or "cuda:N".
    metric : "euclidean" or "cosine".
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = _Estimator._parameter_constraints | {
        "batch_size": [_COUNT],
        "compute_labels": ["boolean"],
        "max_no_improvement": [_NATURAL, None],
        "init_size": [_COUNT, None],
        "reassignment_ratio": [_SHARE],
    }
    _RANDOM_STARTS = 3

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "auto",
        max_iter: int = 100,
        batch_size: int = 1024,
        verbose: int = 0,
        compute_labels: bool = True,
        random_state: Any = None,
        tol: float = 0.0,
        max_no_improvement: int | None = 10,
        init_size: int | None = None,
        n_init: int | str = "auto",
        reassignment_ratio: float = 0.01,
        device: str = "auto",
        metric: str = "euclidean",
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.verbose = verbose
        self.compute_labels = compute_labels
        self.random_state = random_state
        self.tol = tol
        self.max_no_improvement = max_no_improvement
        self.init_size = init_size
        self.n_init = n_init
        self.reassignment_ratio = reassignment_ratio
        self.device = device
        self.metric = metric

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of `X` from random batches. `y` is ignored."""
        X = self._begin(X)
        result = self._best(
            gpukmeans.fit_minibatch,
            X,
            batch_size=self.batch_size,
            max_iter=self.max_iter,
            max_no_improvement=self.max_no_improvement,
            tol=self.tol,
            reassign=self.reassignment_ratio,
            init_size=self._init_size,
            compute_labels=self.compute_labels,
            sample_weight=_weights(sample_weight, X),
        )
        self._keep(result, X)
        self._mass, self._first_seed, self.n_steps_ = result.mass, result.seed, result.n_iter
        self.n_iter_ = math.ceil(self.n_steps_ * min(self.batch_size, X.shape[0]) / X.shape[0])
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """One step, with all of `X` as its batch. The first call also chooses the start."""
        if hasattr(self, "_mass"):
            X = self._checked(X, reset=False)
        else:
            X = self._start_partial_fit(X, sample_weight)
        model = gpukmeans.Clustering.from_centers(
            self.cluster_centers_, metric=self.metric, mass=self._mass
        )
        result = self._call(
            model.update,
            X,
            sample_weight=_weights(sample_weight, X),
            reassign=self.reassignment_ratio,
            compute_labels=self.compute_labels,
            seed=self._first_seed + self.n_steps_,
        ).to_numpy()
        self._keep(result, None)
        self._mass = result.mass
        self.n_steps_ += 1
        return self

    def _start_partial_fit(self, X: Any, sample_weight: Any) -> Any:
        """Centres that were assigned to `cluster_centers_` are the start. Returns the checked X."""
        if hasattr(self, "cluster_centers_"):
            self._validate_params()
            X = self._checked(X, reset=True)
            self.cluster_centers_ = self._matching(self.cluster_centers_)
            seed = seed_number(self._seed())
        else:
            X = self._begin(X)
            weights = _weights(sample_weight, X)
            start = self._best(
                gpukmeans.fit, X, max_iter=0, sample=self._init_size, sample_weight=weights
            )
            self._keep(start, X)
            seed = start.seed
        self._mass, self._first_seed, self.n_steps_ = np.zeros(self.n_clusters), seed, 0
        return X

    def _begin(self, X: Any) -> Any:
        X = super()._begin(X)
        size = self.init_size or 3 * min(self.batch_size, X.shape[0])
        if size < self.n_clusters:
            if self.init_size:
                _warn(
                    f"init_size={size} should be larger than n_clusters={self.n_clusters}. "
                    "Setting it to min(3*n_clusters, n_samples)"
                )
            size = 3 * self.n_clusters
        self._init_size = min(size, X.shape[0])
        return X


def _with_known_shape(X: Any) -> Any:
    """A Dask array whose rows have been counted."""
    if hasattr(X, "to_dask_array"):
        raise TypeError("pass X.to_dask_array(), or give the Dask frame to gpukmeans.fit")
    return X.copy().compute_chunk_sizes() if math.isnan(X.size) else X


def _equals(init: Any, centers: np.ndarray) -> bool:
    return isinstance(init, np.ndarray | list) and np.array_equal(init, centers)


def _warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    warnings.warn(message, category, stacklevel=3)


def _report(step: Any) -> None:
    print(
        f"Iteration {step.iteration}: {step.moved:.2%} of the weight moved, churn {step.churn:.3g}"
    )
