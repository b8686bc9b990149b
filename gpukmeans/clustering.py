"""The result of a fit, and the model that labels new rows."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpukmeans import options, placement, storage
from gpukmeans.algorithms.lloyd import Iteration, Solution
from gpukmeans.backends.protocol import Array, Rows
from gpukmeans.backends.resident import Resident
from gpukmeans.inputs import NUMPY, Origin, Table, as_centers, as_table, to_numpy
from gpukmeans.storage import Model


@dataclass(frozen=True, eq=False, repr=False)
class Clustering:
    """An immutable clustering. Each array that it gives is a copy, in the input's library."""

    _model: Model
    _origin: Origin = NUMPY

    @classmethod
    def from_centers(cls, centers: Any, *, metric: str = "euclidean") -> Clustering:
        """A model with these (k, d) centres, which has seen no rows."""
        cosine = options.setting(metric, None, None).cosine
        table = as_table(centers, "centers")
        own = as_centers(table.values, "centers", cosine)
        counts = np.zeros(len(own), np.int64)
        model = Model(own, metric, counts, np.zeros(len(own)), columns=table.columns)
        return cls(model, table.origin)

    @classmethod
    def _from_solution(cls, solution: Solution, rows: Rows, table: Table, seed: int) -> Clustering:
        model = Model(
            centers=rows.to_host(solution.centers).astype(
                np.float32 if rows.narrow else np.float64
            ),
            metric="cosine" if rows.setting.cosine else "euclidean",
            counts=rows.to_host(solution.counts),
            mass=rows.to_host(solution.mass),
            labels=rows.to_host(solution.labels) if table.origin.on_host else solution.labels,
            inertia=solution.inertia,
            history=tuple(solution.history),
            converged=solution.converged,
            device=rows.device,
            seed=seed,
            columns=table.columns,
        )
        return cls(model, table.origin)

    @property
    def centers(self) -> Any:
        """(k, d). float32 for input that float32 holds exactly, otherwise float64."""
        return self._origin.restore(self._model.centers)

    @property
    def labels(self) -> Any:
        """(n,) int32: each row's nearest centre. None for a model that has seen no rows."""
        return None if self._model.labels is None else self._origin.restore(self._model.labels)

    @property
    def counts(self) -> Any:
        """(k,) rows in each cluster, whatever their weight."""
        return self._origin.restore(self._model.counts)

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

    def with_columns(self, names: Sequence[str] | None, scaling: Any = None) -> Clustering:
        """This model, with the names and the (2, d) `scaling` of the columns that it was fitted on."""
        width = self._model.centers.shape[1]
        if names is not None and len(names) != width:
            raise ValueError(f"names must have {width} entries, not {len(names)}")
        if scaling is not None:
            scaling = as_centers(scaling, "scaling", cosine=False, narrow=False)
            if scaling.shape != (2, width) or not scaling[1].all():
                raise ValueError(f"scaling must be {width} offsets and {width} nonzero scales")
        columns = None if names is None else tuple(map(str, names))
        return replace(self, _model=replace(self._model, columns=columns, scaling=scaling))

    def predict(
        self,
        X: Any,
        return_distance: bool = False,
        *,
        device: str = "auto",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> Any:
        """(n,) labels of the nearest centres and, if asked for, the unsquared distances to them."""

        def labels(part: Resident, centers: Array) -> Array:
            return part.nearest(centers[None, ...])[0, :]

        def distances(part: Resident, centers: Array) -> Array:
            return self._unsquared(part, part.least_distances(centers))

        if return_distance:
            return tuple(self._per_row(X, [labels, distances], device, threads, memory_limit))
        return self._per_row(X, [labels], device, threads, memory_limit)[0]

    def transform(
        self,
        X: Any,
        *,
        device: str = "auto",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> Any:
        """(n, k) unsquared distances from each row to every centre."""

        def distances(part: Resident, centers: Array) -> Array:
            return self._unsquared(part, part.distances(centers))

        return self._per_row(X, [distances], device, threads, memory_limit)[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to exactly this path. A failure leaves any old file as it was."""
        storage.write(self._model, path)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle must open where the input's library or GPU is missing.
        labels = self._model.labels
        return Clustering, (
            replace(self._model, labels=labels if labels is None else to_numpy(labels)),
        )

    def __repr__(self) -> str:
        k, width = self._model.centers.shape
        return (
            f"Clustering(k={k}, d={width}, metric={self.metric!r}, inertia={self.inertia}, "
            f"n_iter={self.n_iter}, converged={self.converged}, device={self.device!r})"
        )

    def _unsquared(self, part: Resident, distances: Array) -> Array:
        xp, narrow = part.xp, part.narrow and self._model.centers.dtype == np.float32
        return xp.astype(xp.sqrt(distances), xp.float32 if narrow else xp.float64, copy=False)

    def _matching_table(self, X: Any) -> Table:
        table, model = as_table(X, wanted=self.columns), self._model
        if table.values.shape[1] != model.centers.shape[1]:
            raise ValueError(
                f"X has {table.values.shape[1]} columns, but the model has {model.centers.shape[1]}"
            )
        if model.scaling is None:
            return table
        offsets, scales = np.asarray(model.scaling, like=table.values)
        return replace(table, values=(table.values - offsets) / scales)

    def _per_row(
        self,
        X: Any,
        functions: list[Callable[[Resident, Array], Array]],
        device: str,
        threads: int | None,
        memory_limit: int | None,
    ) -> list[Any]:
        table, centers = self._matching_table(X), self._model.centers.astype(np.float64)
        setting = options.setting(self.metric, threads, memory_limit)
        results = []
        with placement.place(table, None, setting, device, len(centers)) as rows:
            for function in functions:
                answer = rows.per_row(lambda part, f=function: f(part, part.xp.asarray(centers)))  # type: ignore[misc]
                results.append(rows.to_host(answer) if table.origin.on_host else answer)
        return results if table.origin is NUMPY else [table.origin.restore(r) for r in results]


def load(path: str | os.PathLike[str]) -> Clustering:
    """Open a model that `Clustering.save` wrote. It needs no GPU, and runs no code from the file."""
    return Clustering(storage.read(path))
