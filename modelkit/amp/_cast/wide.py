"""Float32 values in a half-precision model, and how an op takes them together with half ones.

Such a value is marked by its class, so only the ops that read it pay for the adapting. It leaves
float32 at the next norm, or at the next layer if its range allows.
"""

import inspect
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, get_default_nowrap_functions

from modelkit._torch.autograd import no_subclass_torch_function, no_torch_function
from modelkit._torch.functions import op_name
from modelkit._torch.simulation import fake_as_subclass, is_fake, runs_as_fake
from modelkit.amp._autocast import HALF, without_autocast
from modelkit.amp._steps.widening import run_in_float32

_STATISTICS_NORMS = {"batch_norm", "instance_norm"}
NORMS = {"group_norm", "layer_norm", "rms_norm", *_STATISTICS_NORMS}
_BOUNDED = {"normalize", "softmax", "sigmoid", "tanh", "sin", "cos"}
# A hand-written norm multiplies or divides by one of these.
_SPREADS = {"rsqrt", "sqrt", "std", "norm", "linalg_norm", "linalg_vector_norm"}
_SCALINGS = {"mul", "__mul__", "__rmul__", "div", "true_divide", "__truediv__"}
# A layer's op -> the position of the argument, mostly a weight, that says what the layer runs in.
_LAYERS = {
    **{f"conv{kind}{rank}d": 1 for kind in ("", "_transpose") for rank in (1, 2, 3)},
    "linear": 1,
    "addmm": 2,
    "scaled_dot_product_attention": 2,
    "multi_head_attention_forward": 5,
}
_CASTS = {"to", "type", "type_as", "half"}
# These read only the shape or the dtype of a second tensor.
_UNMIXED = {"expand_as", "view_as", "reshape_as", "backward", "grad", *_CASTS}
_SUMS = {"add_", "sub_", "subtract_", "addcmul_", "addcdiv_", "__iadd__", "__isub__"}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_NO_WRAP = get_default_nowrap_functions()
_GET_GRAD = inspect.getattr_static(Tensor, "grad").__get__


class Exact(Tensor):
    """A value that is in float32 for its precision. Narrowing it would round, but not overflow."""

    origin: Tensor | None = None
    """The tensor that ops get in place of this one, if any.

    That is the tensor before it was marked, if it had a subclass of its own, such as `MetaTensor`,
    or the float32 value of a float16 tensor that a sum has overflowed in place.
    """
    target: "weakref.ref[Tensor] | None" = None
    """The float16 tensor that was summed into, if this is the result. Later writes go to both."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(func, args, kwargs or {}, ())

    def __getattr__(self, name: str) -> Any:
        if self.origin is None:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return getattr(self.origin, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unmark(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return unmark(self).detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(unmark(self))

    def __format__(self, format_spec: str) -> str:
        return format(unmark(self), format_spec)


class Large(Exact):
    """A value that is in float32 for its range too: narrowing it to float16 could overflow."""


class _Spread(Large):
    """The standard deviation or norm of a `Large` value. Dividing by it gives one in range."""


def mark(tensor: Tensor, kind: type[Exact]) -> Tensor:
    if type(tensor) is kind or tensor.dtype != torch.float32 or tensor.layout != torch.strided:
        return tensor
    origin = _origin(tensor)
    with _as_plain():
        # The compiler cannot turn one subclass into another.
        plain = tensor.view_as(tensor) if isinstance(tensor, Exact) else tensor
        marked = fake_as_subclass(plain, kind) if runs_as_fake(plain) else plain.as_subclass(kind)
    if origin is not None:
        marked.origin = origin
    return marked


def unmark(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Exact):
        return tensor
    if (origin := _origin(tensor)) is not None:
        return origin
    with _as_plain():
        return tensor.view_as(tensor)


def narrow(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A marked value in `dtype`, for a place that cannot take float32."""
    if not isinstance(tensor, Exact):
        return tensor
    plain = unmark(tensor)
    result = plain.to(dtype)
    can_tell = not (torch.compiler.is_compiling() or result.is_meta)
    if isinstance(tensor, Large) and can_tell and _overflowed(plain, result):
        raise RuntimeError(
            "A result of a float32 module is too large for float16, and has reached a recurrent "
            "layer or a write into a float16 tensor. Add the module whose forward does that to "
            "cast's float32=."
        )
    return result


def _as_plain() -> Any:
    """The context in which a marked tensor acts as a plain one."""
    # While any function mode is on, the compiler calls __torch_function__ of subclasses even if
    # they are turned off. So when compiling, modes are turned off too.
    if torch.compiler.is_compiling():
        return no_torch_function()
    return no_subclass_torch_function()


def _origin(tensor: Tensor) -> Tensor | None:
    """The value as a tensor of another's subclass, if it is one. The compiler cannot ask that."""
    if torch.compiler.is_compiling():
        return None
    if isinstance(tensor, Exact):
        return tensor.origin
    is_plain = type(tensor) is Tensor or isinstance(tensor, torch.nn.Parameter) or is_fake(tensor)
    return None if is_plain else tensor


def _dtype(tensor: Tensor) -> torch.dtype:
    origin = _origin(tensor)
    return tensor.dtype if origin is None else origin.dtype


class Mixing(TorchFunctionMode):
    """Treats every float32 tensor as marked, in a module that has float32 weights or inputs.

    `large` are the weights that the user named, whose results may be out of float16's range.
    """

    def __init__(self, large: list[Tensor]) -> None:
        super().__init__()
        self.large = large

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(func, args, kwargs or {}, self.large)


def _each(change: Callable[[Tensor], Any], value: Any) -> Any:
    """An op's arguments and results hold tensors only in these containers."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([_each(change, item) for item in value])
    if type(value) is dict:
        return {key: _each(change, item) for key, item in value.items()}
    return value


def _run(func: Any, args: Any, kwargs: dict[str, Any], large: Collection[Tensor]) -> Any:
    tensors: list[Tensor] = []
    _each(tensors.append, (args, kwargs))
    if any(_origin(tensor) is not None for tensor in tensors):
        # The other subclass has to see the op, and would not know what to do with ours.
        return _adapt(func, _each(unmark, args), _each(unmark, kwargs), tensors, large)
    with _as_plain():
        return _adapt(func, args, kwargs, tensors, large)


def _adapt(
    func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], large: Collection[Tensor]
) -> Any:
    name = op_name(func)
    with _as_plain():
        dtypes = [_dtype(tensor) for tensor in tensors]
    if name == "__get__" and func in _NO_WRAP:
        # The compiler reads .grad of each input. For a non-leaf, torch warns about that, and the
        # compiler's filter for the warning does not reach this file.
        has_none = func == _GET_GRAD and not (args[0].is_leaf or args[0].retains_grad)
        return None if has_none else func(*args)
    if torch.float32 not in dtypes:
        return func(*args, **kwargs)
    halves = [dtype for dtype in dtypes if dtype in HALF]
    kind = _kind(name, tensors, large)
    is_marked_target = isinstance(tensors[0], Exact)

    def call(dtype: torch.dtype, keep_first: bool = False) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.dtype in (*HALF, torch.float32) else tensor

        rest = _each(convert, tuple(args[keep_first:]))
        return without_autocast(lambda: func(*args[:keep_first], *rest, **_each(convert, kwargs)))

    if kwargs.get("out") is not None:
        if isinstance(kwargs["out"], Tensor) and kwargs["out"].dtype == torch.float16:
            _each(lambda tensor: narrow(tensor, torch.float16), tensors)
        result = func(*args, **kwargs)
    elif name in _UNMIXED:
        result = func(*args, **kwargs)
        if name in _CASTS and isinstance(tensors[0], Large) and _overflowed(args[0], result):
            result = args[0].to(result.device)
    elif is_write(name):
        result = (
            _write(func, args, kwargs, tensors, kind, call) if halves else func(*args, **kwargs)
        )
        if is_marked_target and not torch.compiler.is_compiling():
            _after_write(tensors[0], kind)
        # The target may be a kept buffer, which must not be replaced by a marked alias.
        if not (is_marked_target or isinstance(result, Exact)):
            return result
    elif name in _STATISTICS_NORMS and halves:
        return _with_statistics(func, args, kwargs).to(halves[0])
    elif name in NORMS and halves:
        return call(torch.float32).to(halves[0])
    elif (dtype := _layer_dtype(name, args)) == torch.bfloat16 or (dtype and kind is Exact):
        return call(dtype)
    elif halves and not name:
        # A custom op may write to any of its arguments.
        result = run_in_float32(func, args, kwargs)
    else:
        result = call(torch.float32)
    return _each(lambda tensor: mark(tensor, kind), result)


def is_write(name: str) -> bool:
    """Whether the op of this name changes its first argument in place."""
    return name in _WRITES or (name.endswith("_") and not name.endswith("__"))


def _kind(name: str, tensors: list[Tensor], large: Collection[Tensor]) -> type[Exact]:
    """What the result of an op on these tensors is."""
    spreads = [t for t in tensors if isinstance(t, _Spread)]
    rest = [t for t in tensors if not isinstance(t, _Spread)]
    others = [t for t in rest if isinstance(t, Large) or any(t is kept for kept in large)]
    if name in NORMS or name in _BOUNDED or (spreads and others and name in _SCALINGS):
        return Exact
    if others:
        return _Spread if name in _SPREADS else Large
    if spreads:
        return _Spread if len(spreads) == len(tensors) else Large
    return Exact


def _layer_dtype(name: str, args: Any) -> torch.dtype | None:
    """The half dtype that a layer's op runs in, if it is one."""
    weight = args[_LAYERS[name]] if name in _LAYERS and _LAYERS[name] < len(args) else None
    return weight.dtype if isinstance(weight, Tensor) and weight.dtype in HALF else None


def _write(
    func: Any,
    args: Any,
    kwargs: dict[str, Any],
    tensors: list[Tensor],
    kind: type[Exact],
    call: Callable[..., Any],
) -> Any:
    """Run an op that writes to `args[0]`, where some of the `tensors` are half and some float32."""
    target = args[0]
    if not isinstance(target, Tensor) or target.dtype not in (*HALF, torch.float32):
        return call(torch.float32, keep_first=True)
    if op_name(func) in _SUMS and target.dtype == torch.float16 and kind is not Exact:
        # `x += y` binds x to what we return, so the sum can go on in float32.
        total: Any = mark(func(target.float(), *args[1:], **kwargs), Large)
        _store(target, total)
        if not torch.compiler.is_compiling():
            total.target = weakref.ref(target)
        return total
    _each(lambda tensor: narrow(tensor, target.dtype), tensors[1:])
    return call(target.dtype, keep_first=True)


def _store(target: Any, total: Tensor) -> None:
    """Write a float32 sum to its float16 target, which stands for the sum if it cannot hold it."""
    plain = unmark(total)
    target.copy_(plain)
    # After `x.add_(y)`, the caller may go on with x itself. A graph cannot branch on values.
    can_tell = not (torch.compiler.is_compiling() or target.is_meta)
    if can_tell and not isinstance(target, torch.nn.Parameter) and _overflowed(plain, target):
        target.__class__, target.origin = Large, plain


def _after_write(marked: Any, kind: type[Exact]) -> None:
    """Bring a marked tensor up to date for a caller who ignores the result of a write to it."""
    if kind is Large and type(marked) is Exact:
        marked.__class__ = Large
    target = None if marked.target is None else marked.target()
    # A target that stands for the sum shares its memory already.
    if target is not None and not isinstance(target, Exact):
        _store(target, marked)


def _with_statistics(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a norm that has running statistics on a half input, with all else in float32.

    Statistics that are half get float32 copies, whose updates are written back.
    """
    copies = []

    def widen(tensor: Tensor) -> Tensor:
        is_updated = tensor.dtype in HALF and not isinstance(tensor, torch.nn.Parameter)
        wide = tensor.float()
        if is_updated and not tensor.requires_grad:
            copies.append((tensor, wide))
        return wide

    rest, options = _each(widen, (tuple(args[1:]), kwargs))
    result = without_autocast(lambda: func(args[0], *rest, **options))
    for tensor, wide in copies:
        tensor.copy_(wide)
    return result


def _overflowed(value: Tensor, result: Any) -> bool:
    """Whether `result`, a cast of `value`, has overflowed to infinity in float16."""
    if not isinstance(result, Tensor) or result.dtype != torch.float16:
        return False
    # A graph cannot branch on values, so there the value always stays wide.
    if torch.compiler.is_compiling() or result.is_meta:
        return True
    # A simulation has no values either, and answers for the usual case.
    return not is_fake(result) and bool((result.isinf() & ~value.isinf().to(result.device)).any())
