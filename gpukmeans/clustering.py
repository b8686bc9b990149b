"""The result of a fit, and the model that labels new rows."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from gpukmeans import storage
from gpukmeans.algorithms import minibatch
from gpukmeans.algorithms.lloyd import Iteration, Solution
from gpukmeans.backends.protocol import Rows
from gpukmeans.inputs import (
    NUMPY,
    Origin,
    Table,
    as_amounts,
    as_centers,
    as_scaling,
    as_table,
    as_weights,
    options,
    to_numpy,
    unscaled,
    viewed,
)
from gpukmeans.placement.selection import place
from gpukmeans.prediction.description import Description, Labelled, describe
from gpukmeans.prediction.predict import Centers, Request
from gpukmeans.storage import Model
from gpukmeans.utils.caching import cached_property

_FLOAT32_EXPONENTS = np.finfo(np.float32).maxexp


@dataclass(frozen=True, eq=False, repr=False)
class Clustering:
    """An immutable clustering. Each array that it gives is a copy, in the input's library."""

    _model: Model
    _origin: Origin = NUMPY

    @classmethod
    def from_centers(
        cls, centers: Any, *, metric: str = "euclidean", mass: Any = None
    ) -> Clustering:
        """A model with these (k, d) centres. `update` counts each as (k,) `mass` rows, or none."""
        cosine = options.setting(metric, 1, None).cosine
        table = as_table(centers, "centers")
        own = as_centers(table.values, "centers", cosine)
        mass = np.zeros(len(own)) if mass is None else as_amounts(mass, "mass", len(own)).copy()
        model = Model(own, metric, np.zeros(len(own), np.int64), mass, columns=table.columns)
        return cls(model, table.origin)

    @classmethod
    def _from_solution(
        cls, solution: Solution, rows: Rows, table: Table, seed: int, before: Model | None = None
    ) -> Clustering:
        """A model that is updated from one `before` keeps its dtype and its columns."""
        float32_centers = rows.float32_centers if before is None else before.centers.itemsize == 4
        labels = solution.labels
        xp = np if isinstance(solution.centers, np.ndarray) else rows.xp  # a batch has fetched them
        model = Model(
            centers=rows.to_host(
                xp.astype(solution.centers, xp.float32 if float32_centers else xp.float64)
            ),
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
        """(k, d), in the rows' own units. float32 for unscaled input that it holds exactly."""
        return self._origin.restore(unscaled(self._model.centers, self._model.scaling))

    @property
    def labels(self) -> Any:
        """(n,) int32: each row's nearest centre, unless the fit had limits on the sizes. None for a
        model that has seen no rows.
        """
        return None if self._model.labels is None else self._origin.restore_rows(self._model.labels)

    @property
    def counts(self) -> Any:
        """(k,) rows in each cluster, whatever their weight."""
        return self._origin.restore(self._model.counts)

    @property
    def mass(self) -> Any:
        """(k,) float64 weight of each cluster."""
        return self._origin.restore(self._model.mass)

    @property
    def inertia(self) -> float | None:
        """The weighted sum of squared distances from the rows to their centres."""
        return self._model.inertia

    @property
    def history(self) -> tuple[Iteration, ...]:
        """One record for each Lloyd iteration on the training rows."""
        return self._model.history

    @property
    def n_iter(self) -> int:
        return len(self._model.history)

    @property
    def converged(self) -> bool:
        """Whether `tol` ended the fit, rather than `max_iter` or a callback."""
        return self._model.converged

    @property
    def metric(self) -> str:
        return self._model.metric

    @property
    def device(self) -> str:
        """Where the fit ran."""
        return self._model.device

    @property
    def seed(self) -> int | None:
        """The seed that repeats the fit."""
        return self._model.seed

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the columns, if the data had any."""
        return self._model.columns

    @property
    def scaling(self) -> np.ndarray | None:
        """(2, d) offsets and scales, if new rows become (row − offset) / scale before use."""
        return None if self._model.scaling is None else self._model.scaling.copy()

    @property
    def missing(self) -> tuple[str, ...]:
        """What `gpukmeans predict` reads as no value in a file, beyond the usual words."""
        return self._model.missing

    def with_columns(
        self, names: Sequence[str] | None, scaling: Any = None, missing: Sequence[str] | None = None
    ) -> Clustering:
        """This model, with the names, (2, d) `scaling` and `missing` texts of the columns that it
        was fitted on. The last two stay as they are unless given.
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

    def predict(
        self,
        X: Any,
        return_distance: bool = False,
        *,
        min_size: Any = None,
        max_size: Any = None,
        balanced: bool = False,
        device: str = "auto",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> Any:
        """(n,) labels of the nearest centres and, if asked for, the unsquared distances to them.

        With limits on the sizes, as in `fit`, the labels are those of least cost that keep them.
        """
        request = self._request(X, device, threads, memory_limit)
        k, count = len(self._model.centers), request.table.values.shape[0]
        if limits := options.size_limits(min_size, max_size, balanced, k, count):
            request = request._replace(limits=limits)
        return request.labels_and_distances() if return_distance else request.labels()

    def transform(
        self,
        X: Any,
        *,
        device: str = "auto",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> Any:
        """(n, k) unsquared distances from each row to every centre."""
        return self._request(X, device, threads, memory_limit).distances()

    def nearest_centers(
        self,
        X: Any,
        m: int,
        *,
        device: str = "auto",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> tuple[Any, ...]:
        """(n, m) ids of each row's nearest centres, nearest first, and the unsquared distances."""
        m = options.whole_number(m, "m", 1, len(self._model.centers))
        return self._request(X, device, threads, memory_limit).nearest_centers(m)

    def nearest_rows(
        self,
        X: Any,
        m: int,
        *,
        device: str = "auto",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> tuple[Any, ...]:
        """(k, m) ids of each cluster's own rows, nearest first, and the unsquared distances.

        A cluster with fewer rows is filled up with -1 and infinity.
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
        seed: int | np.random.Generator | None = None,
        device: str = "auto",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> Clustering:
        """A new model, whose centres are the running means of all rows that they have won.

        Its `counts` and `mass` include all batches. `labels` and `inertia` are this batch's, or
        None without `compute_labels`. A centre with less than the share `reassign` of the largest
        mass moves to split a costly cluster, which is drawn with `seed`, if that lowers the cost.
        """
        model, table = self._model, self._matching_table(batch, "batch")
        weights = as_weights(sample_weight, table.values.shape[0])
        setting = options.setting(model.metric, threads, memory_limit)
        reassign, seed = options.share(reassign, "reassign"), options.seed_number(seed)
        k, float32_centers = len(model.centers), model.centers.dtype == np.float32
        needs = minibatch.update_needs(k)
        with place(table, weights, setting, device, 2 * k, k=k, needs=needs) as rows:
            if (
                float32_centers
                and not rows.float32_centers
                and rows.profile.points.high >= _FLOAT32_EXPONENTS
            ):
                raise ValueError("batch holds values too large for the model's float32 centres")
            state = self._centers.values, model.mass, model.counts
            means = minibatch.Means(*map(rows.xp.asarray, state))
            solution = minibatch.update(
                rows, means, float32_centers, reassign, seed, compute_labels
            )
            return self._from_solution(solution, rows, table, seed, model)

    def describe(
        self,
        X: Any,
        *,
        device: str = "auto",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> Description:
        """The clusters' sizes in `X`, their centres, and what sets each apart, to be printed.

        It warns if one unscaled column decides nearly everything.
        """
        description = describe(self._labelled(X, device, threads, memory_limit))
        if description.warning:
            warnings.warn(description.warning, stacklevel=2)
        return description

    def _labelled(self, X: Any, device: str, threads: Any, limit: Any) -> Labelled:
        request = self._request(X, device, threads, limit)
        return Labelled(self._model, request.table, to_numpy(viewed(request.labels(), "labels")[0]))

    def to_numpy(self) -> Clustering:
        """This model, giving NumPy arrays whatever it was fitted on."""
        labels = self._model.labels
        if self._origin is NUMPY and isinstance(labels, np.ndarray | None):
            return self
        return Clustering(replace(self._model, labels=None if labels is None else to_numpy(labels)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to exactly this path. A failure leaves any old file as it was.

        Labels that are a Dask array are left out; `to_numpy().save(path)` includes them.
        """
        storage.write(self._portable(), path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Clustering, (self._portable(),)

    def _portable(self) -> Model:
        """In NumPy alone. Dask labels stay behind: they may be huge, and their cluster gone."""
        is_lazy = is_dask_array(self._model.labels)
        return replace(self._model, labels=None) if is_lazy else self.to_numpy()._model

    def __repr__(self) -> str:
        k, width = self._model.centers.shape
        return (
            f"Clustering(k={k}, d={width}, metric={self.metric!r}, inertia={self.inertia}, "
            f"n_iter={self.n_iter}, converged={self.converged}, device={self.device!r})"
        )

    def _matching_table(self, X: Any, name: str = "X") -> Table:
        table, model = as_table(X, name, self.columns), self._model
        width = model.centers.shape[1]
        if table.values.shape[1] != width:
            raise ValueError(
                f"{name} has {table.values.shape[1]} columns, but the model has {width}"
            )
        return table if model.scaling is None else table.scaled(model.scaling)

    def _request(self, X: Any, device: str, threads: Any, memory_limit: Any) -> Request:
        # Encoding the centres for later calls pays only in a model that has been used before.
        centers = self._centers if "_centers" in vars(self) else Centers(*self._centers[:2])
        table = self._matching_table(X)
        return Request(table, centers, options.setting(self.metric, threads, memory_limit), device)

    @cached_property
    def _centers(self) -> Centers:
        own = self._model.centers
        return Centers(own.astype(np.float64, copy=False), own.itemsize == 4, {})


def warn_of_empty_clusters(result: Clustering) -> None:
    """For a public function to call on what Lloyd left, which refills every cluster that it can."""
    mass = result._model.mass
    if (live := np.count_nonzero(mass)) < len(mass):
        warnings.warn(
            f"X has only {live} distinct rows of positive weight, so {len(mass) - live} of the "
            f"{len(mass)} clusters are empty",
            stacklevel=3,
        )


def load(path: str | os.PathLike[str]) -> Clustering:
    """Open a model that `Clustering.save` wrote. It needs no GPU, and runs no code from it."""
    return Clustering(storage.read(path))
