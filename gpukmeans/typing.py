"""The types of the public functions' arguments, for type checkers and editors."""

from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

_Report = TypeVar("_Report")


class HasShape(Protocol):
    """An array or a frame of any library. Unlike NumPy's `ArrayLike`, it excludes strings."""

    @property
    def shape(self) -> Any: ...


Device = Literal["auto", "cpu", "cuda"] | str  # "cuda:N" cannot be written as a literal
Metric = Literal["euclidean", "cosine"]
Scale = Literal["standard"]
Refine = int | Literal["auto"]
Seed = int | np.random.Generator | None
InitName = Literal["auto", "k-means++", "d2", "farthest", "random", "first", "birch"]
Init = InitName | HasShape | list[Any] | tuple[Any, ...]  # a seeding, or the starting centres
ProgressOption = Literal["auto"] | bool | Callable[[_Report], object]
