"""Float32 values in a half-precision model, and how an op takes them together with half ones.

Such a value is marked by its class, `Exact` or `Large`, which each op passes on to its results. It
leaves float32 at the next norm, or at the next layer if its range allows.
"""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import get_default_nowrap_functions

from modelkit._torch.autograd import no_subclass_torch_function, no_torch_function
from modelkit._torch.fakes import fake_as_subclass, is_fake, runs_as_fake
from modelkit._torch.functions import op_name
from modelkit._torch.mixing import is_in_backward
from modelkit.amp._autocast import HALF, without_autocast
from modelkit.amp._cast import ops
from modelkit.amp._cast.overflow import OUTLIVES_THE_CALL, check_fits, would_overflow
from modelkit.amp._ops import tensors_in
from modelkit.amp._steps.widening import run_in_float32

# The devices whose norms take a half input with float32 statistics. Older torch aborts on MPS.
_MIXING_DEVICES = ("cpu", "cuda")
_NO_WRAP = get_default_nowrap_functions()
_GET_GRAD = inspect.getattr_static(Tensor, "grad").__get__


class Exact(Tensor):
    """A value that is in float32 for its precision. Narrowing it would round, but not overflow."""

    origin: Tensor | None = None
    """The tensor that ops get in place of this one, if any.

    That is the tensor before it was marked, if it had a subclass of its own, such as `MetaTensor`,
    or the float32 value of a float16 tensor that a sum has overflowed in place.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run_op(func, args, kwargs or {}, None)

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
    with as_plain():
        # The compiler cannot turn one subclass into another.
        may_have_mark = isinstance(tensor, Exact) or torch.compiler.is_compiling()
        plain = tensor.view_as(tensor) if may_have_mark else tensor
        marked = fake_as_subclass(plain, kind) if runs_as_fake(plain) else plain.as_subclass(kind)
    if origin is not None:
        marked.origin = origin
    return marked


def unmark(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Exact):
        return tensor
    if (origin := _origin(tensor)) is not None:
        return origin
    with as_plain():
        return tensor.view_as(tensor)


def as_plain() -> Any:
    """The context in which a marked tensor acts as a plain one."""
    # While any function mode is on, the compiler calls __torch_function__ of subclasses even if
    # they are turned off. So when compiling, modes are turned off too.
    if torch.compiler.is_compiling():
        return no_torch_function()
    return no_subclass_torch_function()


def _origin(tensor: Tensor) -> Tensor | None:
    """Return the tensor that ops must get in order to keep a subclass such as `MetaTensor`.

    That is `Exact.origin` for a marked tensor, and `tensor` itself for another library's subclass.
    It is None for a plain tensor, and always while compiling, since the compiler cannot check this.
    """
    if torch.compiler.is_compiling():
        return None
    if isinstance(tensor, Exact):
        return tensor.origin
    is_plain = type(tensor) is Tensor or isinstance(tensor, torch.nn.Parameter) or is_fake(tensor)
    return None if is_plain else tensor


class ForwardPass(Protocol):
    """What `run_op` needs from the running forward pass. `mixing.Mixing` implements this."""

    def marks_all(self) -> bool: ...
    def is_large(self, tensor: Tensor) -> bool: ...
    def note_write(self, target: Tensor, total: Tensor | None) -> None: ...


def each_tensor(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Change each tensor in an op's arguments or results, which use only these containers."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple) or _is_named_result(value):
        return type(value)([each_tensor(change, item) for item in value])
    if type(value) is dict:
        return {key: each_tensor(change, item) for key, item in value.items()}
    return value


def _is_named_result(value: Any) -> bool:
    """Such as the values and indices that `max` and `sort` return."""
    return isinstance(value, tuple) and type(value).__module__ == "torch.return_types"


def run_op(func: Any, args: Any, kwargs: dict[str, Any], forward: ForwardPass | None) -> Any:
    """Run an op on tensors of any mix of dtypes. `forward` is None outside a module's `forward`."""
    tensors = tensors_in(*args, *kwargs.values())
    if any(_origin(tensor) is not None for tensor in tensors):
        # The other subclass has to see the op, and would not know what to do with ours.
        args, kwargs = each_tensor(unmark, (tuple(args), kwargs))
        return _adapt(func, args, kwargs, tensors, forward)
    with as_plain():
        return _adapt(func, args, kwargs, tensors, forward)


def _adapt(
    func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], forward: ForwardPass | None
) -> Any:
    name = op_name(func)
    if name == "__get__" and func in _NO_WRAP:
        # The compiler reads .grad of each input. For a non-leaf, torch warns about that, and the
        # compiler's filter for the warning does not reach this file.
        has_none = func == _GET_GRAD and not (args[0].is_leaf or args[0].retains_grad)
        return None if has_none else func(*args)
    with as_plain():
        values = [tensor if _origin(tensor) is None else unmark(tensor) for tensor in tensors]
        dtypes = [value.dtype for value in values]
        large = [t for t in tensors if isinstance(t, Large) or (forward and forward.is_large(t))]
        promotes = ops.promotes(name, values)
    halves = [dtype for dtype in dtypes if dtype in HALF]
    is_marked = large or any(isinstance(tensor, Exact) for tensor in tensors)
    # What the model's own code does in float32 needs no help, unless torch would refuse the mix.
    is_the_models = forward is not None and not (is_marked or forward.marks_all())
    needs_no_help = not halves or not name or promotes or name in ops.UNMIXED
    if torch.float32 not in dtypes or (is_the_models and needs_no_help):
        return func(*args, **kwargs)
    kind = _kind(name, tensors, large)

    if kwargs.get("out") is not None:
        if isinstance(kwargs["out"], Tensor) and kwargs["out"].dtype == torch.float16:
            _check_all(large)
        result = func(*args, **kwargs)
        for target in tensors_in(kwargs["out"]) if large else ():
            _note_large(target, forward)
    elif name in ops.UNMIXED:
        result = func(*args, **kwargs)
        is_narrowed = name in ops.CASTS and getattr(result, "dtype", None) == torch.float16
        if is_narrowed and isinstance(tensors[0], Large) and _stays_wide(args[0], forward):
            result = args[0].to(result.device)
    elif ops.is_write(name):
        return _write(func, args, kwargs, tensors, large, forward)
    elif name in ops.STATISTICS_NORMS and halves:
        return _with_statistics(func, args, kwargs).to(halves[0])
    elif name in ops.NORMS and halves:
        return _call_in(torch.float32, func, args, kwargs).to(halves[0])
    elif (dtype := ops.layer_dtype(name, args)) == torch.bfloat16 or (dtype and kind is Exact):
        return _call_in(dtype, func, args, kwargs)
    elif promotes:
        result = func(*args, **kwargs)
    elif halves and not name:
        # A custom op may write to any of its arguments.
        result = run_in_float32(func, args, kwargs)
    else:
        result = _call_in(torch.float32, func, args, kwargs)
    return each_tensor(lambda tensor: mark(tensor, kind), result)


def _call_in(
    dtype: torch.dtype, func: Any, args: Any, kwargs: dict[str, Any], keep_first: bool = False
) -> Any:
    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype in (*HALF, torch.float32) else tensor

    rest, options = each_tensor(convert, (tuple(args[keep_first:]), kwargs))
    return without_autocast(lambda: func(*args[:keep_first], *rest, **options))


def _kind(name: str, tensors: list[Tensor], large: list[Tensor]) -> type[Exact]:
    """Which mark the result of an op gets. `large` are those of its `tensors` that may be large."""
    spreads = [tensor for tensor in large if isinstance(tensor, _Spread)]
    has_others = len(large) > len(spreads)
    is_normalising = spreads and has_others and name in ops.SCALINGS
    if not large or name in ops.NORMS or name in ops.BOUNDED or is_normalising:
        return Exact
    is_spread = name in ops.SPREADS if has_others else len(spreads) == len(tensors)
    return _Spread if is_spread else Large


def _stays_wide(value: Tensor, forward: ForwardPass | None) -> bool:
    """Whether a large value stays float32, although code asks for it in float16.

    Reading it would stall a GPU, so in a forward pass it always does, and likewise when backward
    repeats a checkpointed part. Elsewhere, such as in the user's script, it does if it has to.
    """
    if forward is not None or torch.compiler.is_compiling():
        return True
    return is_in_backward() or would_overflow(value)


def _check_all(large: list[Tensor]) -> None:
    for tensor in large:
        check_fits(unmark(tensor))


def _write(
    func: Any,
    args: Any,
    kwargs: dict[str, Any],
    tensors: list[Tensor],
    large: list[Tensor],
    forward: ForwardPass | None,
) -> Any:
    """Run an op that writes to `args[0]`. `tensors` are its arguments with their marks."""
    target, given = args[0] if args else None, tensors[0]
    if not isinstance(target, Tensor):
        # It writes to a list of tensors, as the `_foreach` ops do.
        _check_all(large if any(tensor.dtype == torch.float16 for tensor in tensors) else [])
        result = func(*args, **kwargs)
        for item in tensors_in(target) if large else ():
            _note_large(item, forward)
        return result
    if large and target.dtype == torch.float16:
        if op_name(func) not in ops.COPIES:
            return _sum_into(target, _call_in(torch.float32, func, args, kwargs), forward)
        _check_all(large)
    # Ask first, since the compiler forgets the class of a tensor that an op has written to.
    is_marked = isinstance(given, Exact)
    dtype = target.dtype if target.dtype in HALF else torch.float32
    result = _call_in(dtype, func, args, kwargs, keep_first=True)
    if large:
        _note_large(given, forward)
    # A target without a mark may be a kept buffer, which `buffer += x` must not replace.
    if not is_marked or result is None:
        return result
    return mark(result, Large if large else Exact)


def _note_large(target: Tensor, forward: ForwardPass | None) -> None:
    """After `x.add_(y)`, the caller may go on with a float32 x, which now holds large values."""
    is_eager = not torch.compiler.is_compiling()
    if target.dtype != torch.float32 or (is_eager and isinstance(target, Large)):
        return
    if is_eager and isinstance(target, Exact):
        target.__class__ = Large
    if forward is not None:
        forward.note_write(target, None)


def _sum_into(target: Tensor, total: Tensor, forward: ForwardPass | None) -> Tensor:
    """Copy the float32 `total` into the float16 `target`, and make later ops read `total`."""
    target.copy_(total)
    if forward is None or isinstance(target, torch.nn.Parameter):
        redirect_to_float32(target, total)
        return target
    forward.note_write(target, total)
    return mark(total, Large)


def redirect_to_float32(target: Any, total: Tensor) -> None:
    """Redirect ops on the float16 `target` to its float32 value `total`, if that overflows.

    This changes the class of `target` to `Large`. It is for use outside a forward pass, where no
    `Mixing` mode can redirect ops. For a parameter, for a view of part of a storage, or while
    compiling, an overflow raises instead.
    """
    if torch.compiler.is_compiling() or isinstance(target, torch.nn.Parameter) or _is_part(target):
        check_fits(total, OUTLIVES_THE_CALL)
    elif _stays_wide(total, None):
        target.__class__, target.origin = Large, total


def _is_part(tensor: Tensor) -> bool:
    return tensor.nbytes < tensor.untyped_storage().nbytes()


def _with_statistics(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a norm that has running statistics, with all but a half input in float32.

    Statistics that are half get float32 copies, whose updates are written back.
    """
    copies = []

    def widen(tensor: Tensor) -> Tensor:
        is_updated = tensor.dtype in HALF and not isinstance(tensor, torch.nn.Parameter)
        wide = tensor.float()
        if is_updated and not tensor.requires_grad:
            copies.append((tensor, wide))
        return wide

    x = args[0] if args[0].device.type in _MIXING_DEVICES else args[0].float()
    rest, options = each_tensor(widen, (tuple(args[1:]), kwargs))
    result = without_autocast(lambda: func(x, *rest, **options))
    for tensor, wide in copies:
        tensor.copy_(wide)
    return result
