"""The Numba types of the functions that kernels call. Each emits its own calls."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import errors
from numba.extending import models, register_model

# Given the argument types: the signature, and a function (context, builder, signature, values) that
# emits a call. It is what the definition of a Numba intrinsic returns.
Definition = Callable[..., tuple[Any, Callable[..., Any]] | None]


class Callee(types.Callable, types.Opaque):
    """A function with positional arguments. Unlike Numba's own, it is not in a registry."""

    def __init__(self, name: str, define: Definition, takes_literals: bool = False) -> None:
        self._define, self._takes_literals = define, takes_literals
        self._defined: dict[tuple[Any, ...], Any] = {}
        super().__init__(name)

    @property
    def key(self) -> Any:
        return self._define

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        kinds = tuple(args if self._takes_literals else map(types.unliteral, args))
        if kinds not in self._defined:
            defined = None if kws else self._define(context, *kinds)
            if defined is None:
                raise errors.TypingError(f"{self} does not take {kinds} {kws or ''}")
            self._defined[kinds] = self._defined[defined[0].args] = defined
        return self._defined[kinds][0]

    def get_call_signatures(self) -> Any:
        return [signature for signature, _ in self._defined.values()], True

    def get_impl_key(self, sig: Any) -> Any:
        return self._defined[sig.args][1]


register_model(Callee)(models.OpaqueModel)
