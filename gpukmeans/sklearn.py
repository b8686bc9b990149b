"""scikit-learn's `KMeans` and `MiniBatchKMeans`. docs/migrating.md lists the differences."""

import inspect
import math
import warnings
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, Self, get_args
from weakref import WeakKeyDictionary

import numpy as np

import gpukmeans
from gpukmeans.inputs.dataframes import (
    column_names,
    is_a,
    is_dataframe,
    read_dataframe,
    refuse_lazy_dataframe,
)
from gpukmeans.inputs.lists import list_column, read_lists
from gpukmeans.inputs.options import seed_number
from gpukmeans.typing import Device, Init, InitName, Metric, Refine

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
_MAX_ROWS_SCORED_BY_MODEL = 1 << 14  # an estimate: with more, cached centres save little
# The model behind each estimator's predictions. scikit-learn forbids `predict` to change the
# estimator, so it cannot be cached there.
_MODELS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _skips_check_array(X: Any) -> bool:
    """Whether `X` is a frame or another library's array, which `check_array` would copy."""
    is_array = hasattr(X, "__dlpack__") or hasattr(X, "__dask_graph__")
    return not isinstance(X, np.ndarray) and (is_array or is_dataframe(X))


def _is_on_gpu_or_dask(X: Any) -> bool:
    """Whether results for each row stay in the library of `X`, rather than become NumPy."""
    if hasattr(X, "__dlpack_device__"):
        return X.__dlpack_device__()[0] != _DLPACK_CPU
    return hasattr(X, "__dask_graph__")


def _weights(sample_weight: Any, X: Any) -> Any:
    return np.full(X.shape[0], sample_weight) if isinstance(sample_weight, Real) else sample_weight


class _Estimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """What the two estimators share.

    The fitted state is NumPy arrays only, and users may assign to `cluster_centers_`.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_clusters": [_COUNT],
        "init": [StrOptions(set(get_args(InitName))), callable, "array-like", gpukmeans.Birch],
        "n_init": [StrOptions({"auto"}), _COUNT],
        "max_iter": [_COUNT],
        "tol": [_SHARE],
        "verbose": ["verbose"],
        "random_state": ["random_state", np.random.Generator],
        "device": [str],
        "metric": [StrOptions(set(get_args(Metric)))],
    }
    _RANDOM_STARTS: ClassVar[int]
    metric: Metric = "euclidean"  # pickles of version 0.1.0 do not hold it

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fit, and return the label of each row.

        Parameters
        ----------
        X : array-like of shape (n, d)
            The rows, in any form that `gpukmeans.fit` takes.
        y : ignored
            Present for scikit-learn's pipelines.
        sample_weight : float or array-like of shape (n,), optional
            The weight of each row.

        Returns
        -------
        numpy.ndarray of shape (n,)

        Examples
        --------
        >>> from gpukmeans.sklearn import KMeans
        >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
        >>> estimator = KMeans(2, init=[[0, 0], [10, 0]])
        >>> estimator.fit_predict(X)
        array([0, 0, 1, 1], dtype=int32)
        """
        self.fit(X, sample_weight=sample_weight)
        return self.labels_ if hasattr(self, "labels_") else self.predict(X)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, and return the distance from each row to every centre.

        Parameters
        ----------
        X : array-like of shape (n, d)
            The rows, in any form that `gpukmeans.fit` takes.
        y : ignored
            Present for scikit-learn's pipelines.
        sample_weight : float or array-like of shape (n,), optional
            The weight of each row.

        Returns
        -------
        array of shape (n, n_clusters)
            Unsquared distances, as from `transform`.

        Examples
        --------
        >>> from gpukmeans.sklearn import KMeans
        >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
        >>> KMeans(2).fit_transform(X).min(axis=1)
        array([1., 1., 1., 1.])
        """
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: Any) -> Any:
        """Label each row with its nearest centre.

        Parameters
        ----------
        X : array-like of shape (n, d)
            The rows, in any form that `gpukmeans.fit` takes.

        Returns
        -------
        array of shape (n,)
            NumPy, unless `X` is on a GPU or in Dask.

        Examples
        --------
        >>> from gpukmeans.sklearn import KMeans
        >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
        >>> estimator = KMeans(2, init=[[0, 0], [10, 0]]).fit(X)
        >>> estimator.predict([[9.0, 5.0]])
        array([1], dtype=int32)
        """
        return self._per_row(gpukmeans.Clustering.predict, X)

    def transform(self, X: Any) -> Any:
        """Measure the distance from each row to every centre.

        Parameters
        ----------
        X : array-like of shape (n, d)
            The rows, in any form that `gpukmeans.fit` takes.

        Returns
        -------
        array of shape (n, n_clusters)
            Unsquared distances. They are NumPy, unless `X` is on a GPU or in Dask.

        Examples
        --------
        >>> from gpukmeans.sklearn import KMeans
        >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
        >>> estimator = KMeans(2, init=[[0, 0], [10, 0]]).fit(X)
        >>> estimator.transform([[3.0, 1.0]])
        array([[3., 7.]])
        """
        return self._per_row(gpukmeans.Clustering.transform, X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Score the centres on `X`. Higher is better.

        Parameters
        ----------
        X : array-like of shape (n, d)
            The rows, in any form that `gpukmeans.fit` takes.
        y : ignored
            Present for scikit-learn's pipelines.
        sample_weight : float or array-like of shape (n,), optional
            The weight of each row.

        Returns
        -------
        float
            Minus the inertia of `X`.

        Examples
        --------
        >>> from gpukmeans.sklearn import KMeans
        >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
        >>> KMeans(2).fit(X).score(X)
        -4.0
        """
        X = self._check_new_rows(X)
        weights = _weights(sample_weight, X)
        if type(X) is np.ndarray and len(X) <= _MAX_ROWS_SCORED_BY_MODEL:
            return -self._call(self._model()._inertia, X, weights)
        options = {"sample_weight": weights, "metric": self.metric}
        return -self._call(gpukmeans.metrics.inertia, X, self.cluster_centers_, **options)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "cluster_centers_")

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _check_new_rows(self, X: Any) -> Any:
        if not self.__sklearn_is_fitted__():  # the check itself is slow
            check_is_fitted(self)
        return self._check_rows(X, reset=False)

    def _check_rows(self, X: Any, reset: bool) -> Any:
        if not reset and self._is_matching_array(X):
            return X  # scikit-learn's check takes longer than labelling a thousand rows
        if (lists := list_column(X)) is not None:
            X = read_lists(lists, "X")
        refuse_lazy_dataframe(X, "X")
        if reset:
            self._columns = column_names(X) if is_dataframe(X) else ()
        if _skips_check_array(X):
            X = _with_known_shape(X) if hasattr(X, "__dask_graph__") else X
            X = validate_data(self, X, reset=reset, skip_check_array=True)
            return self._frame_values(X, "X") if is_dataframe(X) else X
        return validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)

    def _frame_values(self, frame: Any, name: str) -> Any:
        """A frame's values, with the columns in the order of the fit.

        scikit-learn refuses another order only if the names are text, so the rest are matched here.
        """
        wanted = tuple(map(str, getattr(self, "_columns", ())))
        # scikit-learn does not see the names of a record batch at all.
        is_unchecked = is_a(frame, "pyarrow", "RecordBatch")
        by_name = wanted and (is_unchecked or sorted(column_names(frame)) == sorted(wanted))
        return read_dataframe(frame, name, wanted if by_name else None, categories=True)[0]

    def _is_matching_array(self, X: Any) -> bool:
        is_plain = type(X) is np.ndarray and X.dtype.kind in "fiu" and X.size > 0
        has_names = hasattr(self, "feature_names_in_")
        return is_plain and not has_names and X.shape[1:] == (getattr(self, "n_features_in_", 0),)

    def _call(self, function: Callable[..., Any], X: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return function(X, *arguments, device=self.device, **options)
        except ValueError:
            # gpukmeans finds NaN in a scan that it makes anyway, so scikit-learn's own scan runs
            # only after an error, to raise the message that its users expect.
            if not _skips_check_array(X):
                assert_all_finite(X, input_name="X")
            raise

    def _per_row(self, method: Callable[..., Any], X: Any) -> Any:
        X = self._check_new_rows(X)
        answer = self._call(method.__get__(self._model()), X)
        return answer if _is_on_gpu_or_dask(X) else np.asarray(answer)

    def _model(self, mass: np.ndarray | None = None) -> gpukmeans.Clustering:
        """A model with the present centres, and any given mass. It is reused for its caches."""
        centers, (form, seen, model) = self.cluster_centers_, _MODELS.get(self, (None,) * 3)
        if (
            type(centers) is np.ndarray
            and form == (centers.dtype, centers.shape, self.metric)
            and seen == np.ascontiguousarray(centers).data
            and (mass is None or mass.tobytes() == model.mass.tobytes())
        ):
            return model
        model = gpukmeans.Clustering.from_centers(centers, metric=self.metric, mass=mass)
        self._remember(model)
        return model

    def _remember(self, model: gpukmeans.Clustering) -> None:
        """Keep the model of the present centres, with their bytes, which show any later change."""
        if type(centers := self.cluster_centers_) is np.ndarray and centers.dtype.kind in "fiu":
            form = centers.dtype, centers.shape, self.metric
            _MODELS[self] = form, bytearray(np.ascontiguousarray(centers).data), model

    def _start_fit(self, X: Any) -> Any:
        """Check the parameters and `X`, and resolve `n_init`. Returns the checked `X`."""
        self._validate_params()
        X = self._check_rows(X, reset=True)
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
        is_generator = isinstance(self.random_state, np.random.Generator)
        return self.random_state if is_generator else check_random_state(self.random_state)

    def _seed(self) -> Any:
        """An integer `random_state` gives the result of `gpukmeans.fit` with that `seed`."""
        if isinstance(self.random_state, Integral | np.random.Generator):
            return self.random_state
        return int(self._generator().randint(1 << 62, dtype=np.int64))

    def _best_fit(self, fit: Callable[..., Any], X: Any, **options: Any) -> Any:
        """Run `fit` from the `n_init` starts, and return the result of least inertia."""
        inits, n_init = [self.init], self._n_init
        if callable(self.init):
            generator = self._generator()
            inits = [self.init(X, self.n_clusters, random_state=generator) for _ in range(n_init)]
            n_init = 1
        options |= {"n_init": n_init, "seed": self._seed(), "metric": self.metric}
        options["progress"] = _print_progress if self.verbose else False
        results = (
            self._call(fit, X, self.n_clusters, init=self._check_init(init), **options)
            for init in inits
        )
        return min(results, key=lambda result: result.inertia).to_numpy()

    def _check_init(self, init: Any) -> Any:
        if isinstance(init, str | gpukmeans.Birch):
            return init
        if is_dataframe(init):
            init = read_dataframe(init, "init", self._columns or None, categories=True)[0]
        elif not _skips_check_array(init):
            init = check_array(init, accept_sparse=True, input_name="init")
        shape, k, width = tuple(init.shape), self.n_clusters, self.n_features_in_
        mismatch = f"The shape of the initial centers {shape} does not match the number of"
        if shape[0] != k:
            raise ValueError(f"{mismatch} clusters {k}.")
        if shape[1:] != (width,):
            raise ValueError(f"{mismatch} features of the data {width}.")
        return init

    def _store_result(self, result: Any, X: Any) -> None:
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
    n_clusters : int, default 8
        The number of clusters.
    init : str, Birch, array-like of shape (n_clusters, d) or callable, default "auto"
        A start that `gpukmeans.fit` takes, or a function `init(X, n_clusters, random_state)`.
    n_init : int or "auto", default "auto"
        The number of starts. "auto" is 10 for "random" or a callable, and otherwise 1.
    max_iter : int, default 300
        The most Lloyd iterations.
    tol : float, default 0.02
        Stop once no cluster gains or loses more than this share of its weight. scikit-learn limits
        the shift of the centres instead.
    verbose : int, default 0
        Whether to print a line for each iteration.
    random_state : int, numpy.random.RandomState or numpy.random.Generator, optional
        An integer is the `seed` of `gpukmeans.fit`.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default "auto"
        Where to compute.
    metric : {"euclidean", "cosine"}, default "euclidean"
        "cosine" divides each row by its length.
    refine : int or "auto", default "auto"
        The effort beyond plain Lloyd, which is 0. "auto" suits the job, and is 0 when `init` is an
        array or a callable.
    min_size, max_size, balanced
        Size limits, as in `gpukmeans.fit`. They hold for `labels_` and `fit_predict`, while
        `predict` gives the nearest centres.
    copy_x, algorithm
        Accepted, and without effect. `X` is never changed.

    Attributes
    ----------
    cluster_centers_ : numpy.ndarray of shape (n_clusters, d)
        The centres.
    labels_ : numpy.ndarray of shape (n,)
        The cluster of each training row.
    inertia_ : float
        The weighted sum of squared distances from those rows to their centres.
    n_iter_ : int
        The number of Lloyd iterations.
    n_features_in_, feature_names_in_
        The number of columns, and their names if the rows had any.

    Examples
    --------
    >>> from gpukmeans.sklearn import KMeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> sorted(KMeans(2, random_state=0).fit(X).cluster_centers_.tolist())
    [[0.0, 1.0], [10.0, 1.0]]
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
        init: Init | gpukmeans.Birch | Callable[..., Any] = "auto",
        n_init: int | Literal["auto"] = "auto",
        max_iter: int = 300,
        tol: float = _DEFAULT_TOL,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: Literal["lloyd", "elkan"] = "lloyd",
        device: Device = "auto",
        metric: Metric = "euclidean",
        refine: Refine = "auto",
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
        """Cluster the rows of `X`.

        Parameters
        ----------
        X : array-like of shape (n, d)
            The rows, in any form that `gpukmeans.fit` takes.
        y : ignored
            Present for scikit-learn's pipelines.
        sample_weight : float or array-like of shape (n,), optional
            The weight of each row.

        Returns
        -------
        self

        Examples
        --------
        >>> from gpukmeans.sklearn import KMeans
        >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
        >>> KMeans(2).fit(X).inertia_
        4.0
        """
        X = self._start_fit(X)
        if self.algorithm == "elkan" and self.n_clusters == 1:
            _warn("algorithm='elkan' doesn't make sense for a single cluster.")
        result = self._best_fit(
            inspect.unwrap(gpukmeans.fit),  # skips its warning, in favour of the one below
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
        self._store_result(result, X)
        # scikit-learn counts assignments, which are one more than our updates, unless the first
        # update moves no centre.
        is_unmoved = result.n_iter == 1 and _equals(self.init, self.cluster_centers_)
        self.n_iter_ = min(result.n_iter + (not is_unmoved), self.max_iter)
        return self


class MiniBatchKMeans(_Estimator):
    """Mini-batch k-means, with the parameters and attributes of `sklearn.cluster.MiniBatchKMeans`.

    Parameters
    ----------
    n_clusters : int, default 8
        The number of clusters.
    init : str, Birch, array-like of shape (n_clusters, d) or callable, default "auto"
        A start that `gpukmeans.fit` takes, or a function `init(X, n_clusters, random_state)`.
    n_init : int or "auto", default "auto"
        The number of starts. "auto" is 3 for "random" or a callable, and otherwise 1.
    batch_size, max_iter, max_no_improvement, tol, init_size, compute_labels
        As in `gpukmeans.fit_minibatch`.
    reassignment_ratio : float, default 0.01
        Move a centre with less than this share of the largest mass, if that lowers the cost.
    verbose : int, default 0
        Whether to print a line for each iteration.
    random_state : int, numpy.random.RandomState or numpy.random.Generator, optional
        An integer is the `seed` of `gpukmeans.fit_minibatch`.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default "auto"
        Where to compute.
    metric : {"euclidean", "cosine"}, default "euclidean"
        "cosine" divides each row by its length.

    Attributes
    ----------
    cluster_centers_ : numpy.ndarray of shape (n_clusters, d)
        The centres.
    labels_ : numpy.ndarray of shape (n,)
        The cluster of each training row.
    inertia_ : float
        The weighted sum of squared distances from those rows to their centres.
    n_steps_, n_iter_ : int
        The number of batches, and how many passes over the rows they amount to.
    n_features_in_, feature_names_in_
        The number of columns, and their names if the rows had any.

    Examples
    --------
    >>> from gpukmeans.sklearn import MiniBatchKMeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> MiniBatchKMeans(2, batch_size=32, random_state=0).fit(X * 100).cluster_centers_.shape
    (2, 2)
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
        init: Init | gpukmeans.Birch | Callable[..., Any] = "auto",
        max_iter: int = 100,
        batch_size: int = 1024,
        verbose: int = 0,
        compute_labels: bool = True,
        random_state: Any = None,
        tol: float = 0.0,
        max_no_improvement: int | None = 10,
        init_size: int | None = None,
        n_init: int | Literal["auto"] = "auto",
        reassignment_ratio: float = 0.01,
        device: Device = "auto",
        metric: Metric = "euclidean",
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
        """Cluster the rows of `X` from random batches.

        Parameters
        ----------
        X : array-like of shape (n, d)
            The rows, in any form that `gpukmeans.fit` takes.
        y : ignored
            Present for scikit-learn's pipelines.
        sample_weight : float or array-like of shape (n,), optional
            The weight of each row.

        Returns
        -------
        self

        Examples
        --------
        >>> from gpukmeans.sklearn import MiniBatchKMeans
        >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
        >>> MiniBatchKMeans(2, init=[[0, 0], [10, 0]], random_state=0).fit(X).labels_
        array([0, 0, 1, 1], dtype=int32)
        """
        X = self._start_fit(X)
        result = self._best_fit(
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
        self._store_result(result, X)
        self._mass, self._first_seed, self.n_steps_ = result.mass, result.seed, result.n_iter
        self.n_iter_ = math.ceil(self.n_steps_ * min(self.batch_size, X.shape[0]) / X.shape[0])
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take one step, with all of `X` as the batch. The first call also chooses the start.

        Parameters
        ----------
        X : array-like of shape (n, d)
            The rows, in any form that `gpukmeans.fit` takes.
        y : ignored
            Present for scikit-learn's pipelines.
        sample_weight : float or array-like of shape (n,), optional
            The weight of each row.

        Returns
        -------
        self

        Examples
        --------
        >>> from gpukmeans.sklearn import MiniBatchKMeans
        >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
        >>> estimator = MiniBatchKMeans(2, init=[[0, 0], [10, 0]])
        >>> estimator.partial_fit(X).partial_fit([[0.0, 4.0]]).cluster_centers_.tolist()
        [[0.0, 2.0], [10.0, 1.0]]
        """
        if hasattr(self, "_mass"):
            X = self._check_rows(X, reset=False)
        else:
            X = self._start_partial_fit(X, sample_weight)
        result = self._call(
            self._model(self._mass).update,
            X,
            sample_weight=_weights(sample_weight, X),
            reassign=self.reassignment_ratio,
            compute_labels=self.compute_labels,
            seed=self._first_seed + self.n_steps_,
        ).to_numpy()
        self._store_result(result, None)
        self._mass = result.mass
        self._remember(result)
        self.n_steps_ += 1
        return self

    def _start_partial_fit(self, X: Any, sample_weight: Any) -> Any:
        """Choose the start, and return the checked `X`.

        Centres that the user has assigned to `cluster_centers_` are the start, if there are any.
        """
        if hasattr(self, "cluster_centers_"):
            self._validate_params()
            X = self._check_rows(X, reset=True)
            self.cluster_centers_ = self._check_init(self.cluster_centers_)
            seed = seed_number(self._seed())
        else:
            X = self._start_fit(X)
            weights = _weights(sample_weight, X)
            start = self._best_fit(
                gpukmeans.fit, X, max_iter=0, sample=self._init_size, sample_weight=weights
            )
            self._store_result(start, X)
            seed = start.seed
        self._mass, self._first_seed, self.n_steps_ = np.zeros(self.n_clusters), seed, 0
        return X

    def _start_fit(self, X: Any) -> Any:
        X = super()._start_fit(X)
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


def _print_progress(step: Any) -> None:
    print(
        f"Iteration {step.iteration}: {step.moved:.2%} of the weight moved, churn {step.churn:.3g}"
    )
