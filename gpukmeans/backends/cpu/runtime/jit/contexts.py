"""Numba's typing and target contexts, as kernels use them. They share its registered functions."""

import functools
import operator
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import callconv, cgutils, cpu, errors, typing
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic
from numba.core.registry import cpu_target
from numba.cpython.builtins import do_minmax

from gpukmeans.backends.cpu.runtime.jit.arguments import Packer, Unboxer
from gpukmeans.backends.cpu.runtime.jit.callees import Callee

_Context = TypeVar("_Context")


def recast(context: Any, kind: type[_Context]) -> _Context:
    """A shallow copy of a context, as an instance of a subclass."""
    copy = object.__new__(kind)
    vars(copy).update(vars(context))
    return copy


def _extreme(name: str, test: Any) -> Callee:
    def emit(target: Any, build: Any, signature: Any, values: Any) -> Any:
        return do_minmax(target, build, signature.args, values, test)

    return Callee(name, lambda context, *kinds: (context.unify_types(*kinds)(*kinds), emit))


def _truth(_: Any, kind: Any) -> Any:
    def emit(target: Any, build: Any, signature: Any, values: Any) -> Any:
        return cgutils.is_not_scalar_zero(build, values[0])

    return (types.boolean(kind), emit) if isinstance(kind, types.Number | types.Boolean) else None


# By Python function. For each of these three, Numba would compile a function of its own.
CALLEES: dict[Any, Callee] = {
    min: _extreme("min", operator.lt),
    max: _extreme("max", operator.gt),
    bool: Callee("bool", _truth),
}


class TypingContext(typing.Context):
    """Remembers its answers, since type inference asks the same questions many times."""

    @functools.cached_property
    def _answers(self) -> dict[Any, Any]:
        return {}

    def _remembered(self, resolve: Any, key: Any, *question: Any) -> Any:
        if key not in self._answers:
            self._answers[key] = resolve(*question)
        return self._answers[key]

    def resolve_value_type(self, val: Any) -> Any:
        if isinstance(val, _Intrinsic) and val not in CALLEES:
            CALLEES[val] = Callee(val._name, val._defn, val._prefer_literal)
        if isinstance(val, Dispatcher):  # it would be called with Numba's form of the arguments
            raise errors.TypingError(f"A kernel can call only helpers and subroutines, not {val}.")
        return CALLEES[val] if callable(val) and val in CALLEES else super().resolve_value_type(val)

    def resolve_function_type(self, func: Any, args: Any, kws: Any) -> Any:
        if kws or not all(isinstance(kind, types.Type) for kind in args):  # a constant index
            return super().resolve_function_type(func, args, kws)
        key = func, tuple(args)
        return self._remembered(super().resolve_function_type, key, func, args, kws)

    def resolve_getattr(self, typ: Any, attr: str) -> Any:
        return self._remembered(super().resolve_getattr, (typ, attr), typ, attr)


class _NoExceptions(callconv.CPUCallConv):
    """Numba's checks, such as that of an index into a tuple, are assumed to pass."""

    def return_user_exc(self, builder: Any, *exception: Any, **location: Any) -> None:
        builder.unreachable()

    return_status_propagate = return_user_exc


class _ArrayValue:
    """Reads the fields of an array in registers. Numba's own proxy copies it to the stack."""

    def __init__(self, model: Any, build: Any, value: Any) -> None:
        self._model, self._build, self._value = model, build, value

    def __getattr__(self, name: str) -> Any:
        return self._build.extract_value(self._value, self._model.get_field_position(name))

    def _getvalue(self) -> Any:
        return self._value


class TargetContext(cpu.CPUContext):
    """Lowers the bodies of kernels and helpers."""

    @property
    def call_conv(self) -> Any:
        return _NoExceptions(self)

    def refresh(self) -> None:
        """Numba has done it for this kernel, and would repeat it after each failed look-up."""

    def post_lowering(self, mod: Any, library: Any) -> None:
        """Numba links its reference counting here."""

    def get_function(self, fn: Any, sig: Any, _firstcall: bool = True) -> Any:
        if isinstance(fn, Callee):
            return lambda build, values, loc=None: fn.get_impl_key(sig)(self, build, sig, values)
        return super().get_function(fn, sig, _firstcall)

    def make_array(self, typ: Any) -> Any:
        proxy, model = super().make_array, self.data_model_manager[typ]

        def make(context: Any, builder: Any, value: Any = None, ref: Any = None) -> Any:
            if value is None:
                return proxy(typ)(context, builder, ref=ref)
            return _ArrayValue(model, builder, value)

        return make


class EntryContext(cpu.CPUContext):
    """Lowers the call from Python to a kernel."""

    def get_arg_packer(self, fe_args: Any) -> Packer:
        return Packer(self, fe_args)

    def get_python_api(self, builder: ir.IRBuilder) -> Unboxer:
        return Unboxer(self, builder)


@functools.cache
def target_context() -> TargetContext:
    """It counts no references, and a division by zero gives what it gives in NumPy."""
    context = recast(cpu_target.target_context, TargetContext)
    context.typing_context = recast(cpu_target.typing_context, TypingContext)
    context.enable_nrt, context.error_model = False, callconv.create_error_model("numpy", context)
    return context
