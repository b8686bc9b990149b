"""The result of a fit, and the model that labels new rows."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np
from array_api_compat import is_dask_array

from gpukmeans import storage
from gpukmeans.algorithms import minibatch, small_inertia
from gpukmeans.algorithms.lloyd import Iteration, Solution
from gpukmeans.backends.protocol import Rows, RunningMeans
from gpukmeans.inputs import options
from gpukmeans.inputs.arguments import as_centers, as_nonnegative, as_scaling, as_weights
from gpukmeans.inputs.origins import NUMPY, Origin, to_numpy, view_array
from gpukmeans.inputs.tables import Table, as_table, unscale
from gpukmeans.placement.selection import place
from gpukmeans.prediction.description import Description, LabelledRows, describe
from gpukmeans.prediction.predict import Centers, Request
from gpukmeans.prediction.shortcut import find_neighbours_again, predict_again
from gpukmeans.storage import Model
from gpukmeans.typing import Device, Metric, Seed
from gpukmeans.utils.caching import cached_property
from gpukmeans.utils.threads import MAX_THREADS

_FLOAT32_MAX_EXPONENT = np.finfo(np.float32).maxexp
_COUNTS_AT_EACH_END = 4  # that `repr` shows of a long list of clusters


class _PredictOptions(TypedDict, total=False):
    min_size: Any
    max_size: Any
    balanced: bool
    device: Device
    threads: int | None
    memory_limit: int | None


@dataclass(frozen=True, eq=False, repr=False)
class Clustering:
    """The result of a fit, which is also the model that labels new rows.

    `fit`, `fit_batch`, `fit_minibatch`, `load` and `Clustering.from_centers` make one. It is
    immutable: each array that it gives is a new copy, in the array library of the input.

    Attributes
    ----------
    centers, labels, counts, mass, inertia
        The clusters.
    history, n_iter, converged, metric, device, seed
        How the fit ran.
    columns, scaling, missing
        How new rows are read.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> result = gpukmeans.fit(X, 2, init=[[0, 0], [10, 0]], device="cpu", seed=7)
    >>> result
    Clustering(k=2, d=2, counts=[2, 2], metric='euclidean', inertia=4.0, n_iter=1, ...)
    >>> result.centers
    array([[ 0.,  1.],
           [10.,  1.]])
    >>> result.labels, result.counts, result.mass
    (array([0, 0, 1, 1], dtype=int32), array([2, 2]), array([2., 2.]))
    >>> result.history, result.converged, result.device, result.seed
    ((Iteration(churn=0.0, moved=0.0),), True, 'cpu', 7)
    >>> result.columns, result.scaling, result.missing
    (None, None, ())
    """

    _model: Model
    _origin: Origin = NUMPY

    @classmethod
    def from_centers(
        cls, centers: Any, *, metric: Metric = "euclidean", mass: Any = None
    ) -> Clustering:
        """Make a model from known centres. Its `labels` and `inertia` are None.

        Parameters
        ----------
        centers : array-like of shape (k, d)
            The centres. A frame also gives the names of the columns.
        metric : {"euclidean", "cosine"}, default "euclidean"
            Under "cosine" the centres are scaled to length 1.
        mass : array-like of shape (k,), optional
            The weight that each centre already stands for in `update`. The default is 0.

        Returns
        -------
        Clustering

        Examples
        --------
        >>> import gpukmeans
        >>> model = gpukmeans.Clustering.from_centers([[0.0], [10.0]])
        >>> model.predict([[1.0], [8.0]])
        array([0, 1], dtype=int32)
        """
        cosine = options.setting(metric, 1, None).cosine
        table = as_table(centers, "centers")
        centers = as_centers(table.values, "centers", cosine)
        k = len(centers)
        mass = np.zeros(k) if mass is None else as_nonnegative(mass, "mass", k).copy()
        model = Model(centers, metric, np.zeros(k, np.int64), mass, columns=table.columns)
        return cls(model, table.origin)

    @classmethod
    def _from_solution(
        cls, solution: Solution, rows: Rows, table: Table, seed: int, before: Model | None = None
    ) -> Clustering:
        """Wrap a solution. If it updates the model `before`, that dtype and those columns stay."""
        float32_centers = rows.float32_centers if before is None else before.centers.itemsize == 4
        labels = solution.labels
        # `fit_batch` has already copied its solutions to the host.
        xp = np if isinstance(solution.centers, np.ndarray) else rows.xp
        dtype = xp.float32 if float32_centers else xp.float64
        model = Model(
            centers=rows.to_host(xp.astype(solution.centers, dtype)),
            metric="cosine" if rows.setting.cosine else "euclidean",
            counts=rows.to_host(solution.counts),
            mass=rows.to_host(solution.mass),
            labels=rows.to_host(labels) if labels is not None and table.origin.on_host else labels,
            inertia=solution.inertia,
            history=tuple(solution.history),
            converged=solution.converged,
            device=rows.device,
            seed=seed,
            columns=(before and before.columns) or table.columns,
            scaling=table.scaling,
            missing=before.missing if before else (),
        )
        return cls(model, table.origin)

    @property
    def centers(self) -> Any:
        """The (k, d) centres, in the units of the input.

        They are float32 if the input is unscaled and float32 holds its dtype, and else float64.
        """
        return self._origin.restore(unscale(self._model.centers, self._model.scaling))

    @property
    def labels(self) -> Any:
        """The (n,) int32 cluster of each row: its nearest centre, unless the fit had size limits.

        It is None after `from_centers` or `compute_labels=False`.
        """
        return None if self._model.labels is None else self._origin.restore_rows(self._model.labels)

    @property
    def counts(self) -> Any:
        """The (k,) number of rows in each cluster, whatever their weight."""
        return self._origin.restore(self._model.counts)

    @property
    def mass(self) -> Any:
        """The (k,) float64 total weight of each cluster."""
        return self._origin.restore(self._model.mass)

    @property
    def inertia(self) -> float | Any:
        """The weighted sum of squared distances from the rows to their centres.

        Every fit gives a float. It is None only after `from_centers`, and after `update` with
        `compute_labels=False`.
        """
        # `Any` stands for None, so that type checkers let a fit's result be used as a number.
        return self._model.inertia

    @property
    def history(self) -> tuple[Iteration, ...]:
        """A `(churn, moved)` record for each Lloyd iteration. `Progress` defines the two."""
        return self._model.history

    @property
    def n_iter(self) -> int:
        """The number of iterations in `history`."""
        return len(self._model.history)

    @property
    def converged(self) -> bool:
        """Whether `tol` ended the fit, rather than `max_iter` or a callback."""
        return self._model.converged

    @property
    def metric(self) -> Metric:
        """The metric of the fit, "euclidean" or "cosine". New rows are measured by it too."""
        return self._model.metric

    @property
    def device(self) -> str:
        """The device that the fit ran on, such as "cpu" or "cuda:0"."""
        return self._model.device

    @property
    def seed(self) -> int | Any:
        """The seed that repeats the fit. It is None only after `from_centers`."""
        return self._model.seed

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the columns, or None if the input had none."""
        return self._model.columns

    @property
    def scaling(self) -> np.ndarray | None:
        """The (2, d) offsets and scales, or None. New rows become (row − offset) / scale."""
        return None if self._model.scaling is None else self._model.scaling.copy()

    @property
    def missing(self) -> tuple[str, ...]:
        """Extra texts that the command `gpukmeans predict` reads as missing values in a file."""
        return self._model.missing

    def with_columns(
        self, names: Sequence[str] | None, scaling: Any = None, missing: Sequence[str] | None = None
    ) -> Clustering:
        """Describe the columns that this model was fitted on.

        Parameters
        ----------
        names : sequence of d str, or None
            The names by which the columns of later frames are matched.
        scaling : array-like of shape (2, d), optional
            Offsets and scales: new rows become (row − offset) / scale, and the model's centres
            count as already scaled. The default keeps the present scaling.
        missing : sequence of str, optional
            Extra texts that mean a missing value in a file. The default keeps the present ones.

        Returns
        -------
        Clustering
            A new model.

        Examples
        --------
        >>> import gpukmeans
        >>> model = gpukmeans.Clustering.from_centers([[0.0], [10.0]])
        >>> named = model.with_columns(["age"], scaling=[[20], [2]])
        >>> named.columns, named.centers.tolist()
        (('age',), [[20.0], [40.0]])
        """
        model, width = self._model, self._model.centers.shape[1]
        if names is not None and len(names) != width:
            raise ValueError(f"names must have {width} entries, not {len(names)}")
        if isinstance(missing, str):
            raise TypeError(f"missing must be a list of texts, such as [{missing!r}]")
        described = replace(
            model,
            columns=None if names is None else tuple(map(str, names)),
            scaling=model.scaling if scaling is None else as_scaling(scaling, width),
            missing=model.missing if missing is None else tuple(map(str, missing)),
        )
        return replace(self, _model=described)

    @overload
    def predict(
        self, X: Any, return_distance: Literal[True], **options: Unpack[_PredictOptions]
    ) -> tuple[Any, Any]: ...
    @overload
    def predict(
        self, X: Any, return_distance: bool = False, **options: Unpack[_PredictOptions]
    ) -> Any: ...
    def predict(
        self,
        X: Any,
        return_distance: bool = False,
        *,
        min_size: Any = None,
        max_size: Any = None,
        balanced: bool = False,
        device: Device = "auto",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> Any:
        """Label each row with its nearest centre. The lowest index wins a tie.

        Parameters
        ----------
        X : array-like of shape (n, d)
            The rows, in any form that `fit` takes.
        return_distance : bool, default False
            Whether to return the distances too.
        min_size, max_size, balanced
            Size limits, as in `fit`. The labels are then the cheapest assignment that meets them.
        device, threads, memory_limit
            As in `fit`.

        Returns
        -------
        labels : array of shape (n,)
            The int32 cluster of each row, in the array library of `X`.
        distances : array of shape (n,)
            The unsquared distance from each row to its centre. Only with `return_distance`.

        Examples
        --------
        >>> import gpukmeans
        >>> model = gpukmeans.Clustering.from_centers([[0.0], [10.0]])
        >>> model.predict([[1.0], [8.0]], return_distance=True)
        (array([0, 1], dtype=int32), array([1., 2.]))
        """
        has_no_limits = min_size is max_size is None and balanced is False
        if has_no_limits and _allows_shortcut(device, threads, memory_limit):
            found = predict_again(self._model, self._centers, X, return_distance)
            if found is not None:
                return found
        request = self._request(X, device, threads, memory_limit)
        k, count = len(self._model.centers), request.table.values.shape[0]
        if limits := options.size_limits(min_size, max_size, balanced, k, count):
            request = request._replace(limits=limits)
        return request.labels_and_distances() if return_distance else request.labels()

    def transform(
        self,
        X: Any,
        *,
        device: Device = "auto",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> Any:
        """Measure the distance from each row to every centre.

        Parameters
        ----------
        X : array-like of shape (n, d)
            The rows, in any form that `fit` takes.
        device, threads, memory_limit
            As in `fit`.

        Returns
        -------
        array of shape (n, k)
            Unsquared distances. They are float32 if the rows and the centres both are.

        Examples
        --------
        >>> import gpukmeans
        >>> model = gpukmeans.Clustering.from_centers([[0.0], [10.0]])
        >>> model.transform([[1.0], [8.0]])
        array([[1., 9.],
               [8., 2.]])
        """
        return self._request(X, device, threads, memory_limit).distances()

    def nearest_centers(
        self,
        X: Any,
        m: int,
        *,
        device: Device = "auto",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> tuple[Any, Any]:
        """Find the `m` nearest centres of each row, without an n × k matrix.

        Parameters
        ----------
        X : array-like of shape (n, d)
            The rows, in any form that `fit` takes.
        m : int
            How many centres to find, from 1 to k.
        device, threads, memory_limit
            As in `fit`.

        Returns
        -------
        ids : array of shape (n, m)
            The centres, nearest first. The first column equals `predict(X)`.
        distances : array of shape (n, m)
            The unsquared distances to them.

        Examples
        --------
        >>> import gpukmeans
        >>> model = gpukmeans.Clustering.from_centers([[0.0], [10.0]])
        >>> model.nearest_centers([[8.0]], 2)
        (array([[1, 0]], dtype=int32), array([[2., 8.]]))
        """
        m = options.whole_number(m, "m", 1, len(self._model.centers))
        if _allows_shortcut(device, threads, memory_limit):
            found = find_neighbours_again(self._model, self._centers, X, m)
            if found is not None:
                return found
        return self._request(X, device, threads, memory_limit).nearest_centers(m)

    def nearest_rows(
        self,
        X: Any,
        m: int,
        *,
        device: Device = "auto",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> tuple[Any, Any]:
        """Find the `m` rows of each cluster that are nearest to its centre.

        Parameters
        ----------
        X : array-like of shape (n, d)
            The rows, in any form that `fit` takes.
        m : int
            How many rows to find for each cluster.
        device, threads, memory_limit
            As in `fit`.

        Returns
        -------
        ids : array of shape (k, m)
            Row numbers, nearest first. A cluster with fewer than `m` rows is padded with -1.
        distances : array of shape (k, m)
            The unsquared distances to the centre, padded with infinity.

        Examples
        --------
        >>> import gpukmeans
        >>> model = gpukmeans.Clustering.from_centers([[0.0], [10.0]])
        >>> ids, distances = model.nearest_rows([[3.0], [1.0], [8.0]], 2)
        >>> ids.tolist(), distances.tolist()
        ([[1, 0], [2, -1]], [[1.0, 3.0], [2.0, inf]])
        """
        m = options.whole_number(m, "m", 1)
        return self._request(X, device, threads, memory_limit).nearest_rows(m)

    def update(
        self,
        batch: Any,
        *,
        sample_weight: Any = None,
        reassign: float = 0.0,
        compute_labels: bool = True,
        seed: Seed = None,
        device: Device = "auto",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> Clustering:
        """Take one mini-batch step: each centre becomes the running mean of its rows so far.

        Parameters
        ----------
        batch : array-like of shape (n, d)
            The new rows, in any form that `fit` takes.
        sample_weight : array-like of shape (n,), optional
            The weight of each new row.
        reassign : float, default 0.0
            A centre with less than this share of the largest mass moves to split a costly cluster,
            if that lowers the cost.
        compute_labels : bool, default True
            False saves the second pass over the batch. `labels` and `inertia` are then None.
        seed : int or numpy.random.Generator, optional
            Seeds the draw of the clusters that `reassign` splits.
        device, threads, memory_limit
            As in `fit`.

        Returns
        -------
        Clustering
            A new model. Its `counts` and `mass` include all batches, while its `labels` and
            `inertia` describe this one.

        Examples
        --------
        >>> import gpukmeans
        >>> model = gpukmeans.Clustering.from_centers([[0.0], [10.0]])
        >>> model = model.update([[1.0], [8.0]]).update([[3.0]])
        >>> model.centers.tolist(), model.counts.tolist()
        ([[2.0], [8.0]], [2, 1])
        """
        model, table = self._model, self._matching_table(batch, "batch")
        weights = as_weights(sample_weight, table.values.shape[0])
        setting = options.setting(model.metric, threads, memory_limit)
        reassign, seed = options.share(reassign, "reassign"), options.seed_number(seed)
        k, float32_centers = len(model.centers), model.centers.dtype == np.float32
        needs = minibatch.update_needs(k)
        with place(table, weights, setting, device, 2 * k, k=k, needs=needs) as rows:
            downcasts = float32_centers and not rows.float32_centers
            if downcasts and rows.profile.points.high >= _FLOAT32_MAX_EXPONENT:
                raise ValueError("batch holds values too large for the model's float32 centres")
            if rows.resident is not None and setting.memory_limit is None:
                rows.resident.reuse_searches(k, self._updates)
            state = self._centers.values, model.mass, model.counts
            means = RunningMeans(*map(rows.xp.asarray, state))
            solution = minibatch.update(
                rows, means, float32_centers, reassign, seed, compute_labels
            )
            updated = self._from_solution(solution, rows, table, seed, model)
        vars(updated)["_updates"] = self._updates
        return updated

    def describe(
        self,
        X: Any,
        *,
        device: Device = "auto",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> Description:
        """Report the clusters' sizes in `X`, their centres, and what sets each one apart.

        Parameters
        ----------
        X : array-like of shape (n, d)
            The rows, in any form that `fit` takes.
        device, threads, memory_limit
            As in `fit`.

        Returns
        -------
        Description
            It prints as a table. docs/api.md lists its attributes.

        Warns
        -----
        UserWarning
            If one unscaled column holds nearly all the variance.

        Examples
        --------
        >>> import gpukmeans
        >>> model = gpukmeans.Clustering.from_centers([[0.0], [10.0]])
        >>> model.with_columns(["age"]).describe([[-1.0], [1.0], [9.0], [11.0]])
        cluster  rows    age
              0     2   0.00
              1     2  10.00
        <BLANKLINE>
        What sets each cluster apart, in standard deviations from the mean:
              0  low age (-1.0)
              1  high age (+1.0)
        """
        description = describe(self._label_rows(X, device, threads, memory_limit), threads)
        if description.warning:
            warnings.warn(description.warning, stacklevel=2)
        return description

    def _inertia(self, X: np.ndarray, sample_weight: Any, device: str) -> float:
        """`metrics.inertia` of a few rows, with the cached centres."""
        weights = as_weights(sample_weight, len(X))
        squares = self._request(X, device, None, None).squared_distances()
        return small_inertia.inertia(squares, weights)

    def _label_rows(self, X: Any, device: str, threads: Any, memory_limit: Any) -> LabelledRows:
        request = self._request(X, device, threads, memory_limit)
        labels = to_numpy(view_array(request.labels(), "labels")[0])
        return LabelledRows(self._model, request.table, labels)

    def to_numpy(self) -> Clustering:
        """Make the model give NumPy arrays, whatever it was fitted on.

        Returns
        -------
        Clustering
            The same clusters. Labels on a GPU or in Dask have been copied to the host.

        Examples
        --------
        >>> import gpukmeans
        >>> model = gpukmeans.Clustering.from_centers([[0.0], [10.0]])
        >>> type(model.to_numpy().centers)
        <class 'numpy.ndarray'>
        """
        labels = self._model.labels
        if self._origin is NUMPY and isinstance(labels, np.ndarray | None):
            return self
        labels = None if labels is None else to_numpy(labels)
        return Clustering(replace(self._model, labels=labels))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file that `load` opens. A failure leaves any old file as it was.

        Labels that are a Dask array are left out; `to_numpy().save(path)` includes them.

        Parameters
        ----------
        path : str or path-like
            The file to write. No suffix is added.

        Examples
        --------
        >>> import gpukmeans
        >>> model = gpukmeans.Clustering.from_centers([[0.0], [10.0]])
        >>> model.save("model.npz")
        """
        storage.write(self._portable(), path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Clustering, (self._portable(),)

    def _portable(self) -> Model:
        """The model in NumPy arrays alone, for a file or a pickle.

        Dask labels are left out: they may be huge, and their Dask cluster may be gone.
        """
        is_lazy = is_dask_array(self._model.labels)
        return replace(self._model, labels=None) if is_lazy else self.to_numpy()._model

    def __repr__(self) -> str:
        (k, width), counts, end = self._model.centers.shape, self._model.counts, _COUNTS_AT_EACH_END
        shown = counts if k <= 2 * end + 2 else [*counts[:end], "...", *counts[-end:]]
        return (
            f"Clustering(k={k}, d={width}, counts=[{', '.join(map(str, shown))}], "
            f"metric={self.metric!r}, inertia={self.inertia}, n_iter={self.n_iter}, "
            f"converged={self.converged}, device={self.device!r})"
        )

    def _matching_table(self, X: Any, name: str = "X", threads: int = 1) -> Table:
        """New rows, with their columns in the order and the scale of the model."""
        table, model = as_table(X, name, self.columns, threads), self._model
        given, width = table.values.shape[1], model.centers.shape[1]
        if given != width:
            raise ValueError(f"{name} has {given} columns, but the model has {width}")
        return table if model.scaling is None else table.scaled(model.scaling)

    def _request(self, X: Any, device: str, threads: Any, memory_limit: Any) -> Request:
        setting = options.setting(self.metric, threads, memory_limit)
        table = self._matching_table(X, threads=setting.threads)
        return Request(table, self._centers, setting, device)

    @cached_property
    def _centers(self) -> Centers:
        centers = self._model.centers
        return Centers(centers.astype(np.float64, copy=False), centers.itemsize == 4, {})

    @cached_property
    def _updates(self) -> dict[Any, Any]:
        """The cache of `reuse_searches`. It suits any centres, so updated models share it."""
        return {}


def _allows_shortcut(device: Any, threads: Any, memory_limit: Any) -> bool:
    if threads is not None:
        options.whole_number(threads, "threads", 1, MAX_THREADS)
    return memory_limit is None and device in ("auto", "cpu")


def warn_of_empty_clusters(result: Clustering) -> None:
    """Warn the caller of a public function if Lloyd's algorithm left a cluster empty.

    Lloyd refills every cluster that it can, so an empty one means too few distinct rows.
    """
    mass = result._model.mass
    if (filled := np.count_nonzero(mass)) < len(mass):
        warnings.warn(
            f"X has only {filled} distinct rows of positive weight, so {len(mass) - filled} of the "
            f"{len(mass)} clusters are empty",
            stacklevel=3,
        )


def load(path: str | os.PathLike[str]) -> Clustering:
    """Open a model that `Clustering.save` wrote. This needs no GPU, and runs no code from the file.

    Parameters
    ----------
    path : str or path-like
        The model file.

    Returns
    -------
    Clustering
        The model, which gives NumPy arrays.

    Raises
    ------
    ValueError
        If the file is damaged, is not a model, or has a newer format.

    Examples
    --------
    >>> import gpukmeans
    >>> model = gpukmeans.Clustering.from_centers([[0.0], [10.0]])
    >>> model.save("model.npz")
    >>> gpukmeans.load("model.npz").centers.tolist()
    [[0.0], [10.0]]
    """
    return Clustering(storage.read(path))
