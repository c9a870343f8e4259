"""Put steps around one module's `forward`, in a way that survives copying, and take them off.

Hooks cannot replace a computation, and a swapped class clashes with FSDP2 and parametrisations,
which swap it too. So the module holds its steps as data, and its `forward` becomes a function that
looks them up on whichever module it is bound to. So if another library wraps, unbinds or copies
that function, a call still runs the right module's weights, with its current steps.
"""

import copyreg
import dataclasses
import functools
import inspect
import weakref
from types import MethodType
from typing import Any

import torch
from torch import nn

from modelkit._stored import Partial, by_id, reduce_by_id
from modelkit._torch.modules import REPLICATE
from modelkit.amp._steps.attached import ATTACHED, Attached, Call, Inner, Step, steps_of, upgraded
from modelkit.amp._steps.entry import entry_for, is_entry, run_steps
from modelkit.amp._steps.methods import run_method, shadow_methods, unshadow_methods
from modelkit.amp._steps.patches import is_unpatched
from modelkit.amp._steps.slots import OWN_KEYS, Slot, all_slots, innermost

__all__ = [
    "Call",
    "Step",
    "attach",
    "detach",
    "has_own_forward",
    "is_callable",
    "runs_forward_of",
    "steps_of",
]

# The attributes that _follow_copies sets, and the one in which 0.1.0 held the steps.
_COPY_HOOKS = (REPLICATE, "__reduce_ex__", "_modelkit_forward")


def attach(module: nn.Module, steps: tuple[Step, ...]) -> None:
    """Give `module` these steps, in place of any that it has."""
    inner = _inner_of(module, innermost(module))
    _link(module, inner, list(all_slots(module)))
    vars(module)[ATTACHED] = Attached(inner, steps)
    _follow_copies(module)


def detach(module: nn.Module) -> None:
    """Remove the module's steps, and put back the `forward` that it had.

    If another library has captured our `forward` in a closure, it has to stay there. It then finds
    no steps, and just calls the module.
    """
    state = vars(module)
    for slot in list(all_slots(module)):
        # A traced module's slot is empty, and its class raises if it is asked for its forward.
        is_own = slot.cell is None and slot.get() is not None
        if is_own and is_entry(entry := _function_of(module, slot)):
            if entry.inner is None and slot.holder is state and slot.key == "forward":
                del state["forward"]
            else:
                slot.set(_bound(module, entry.inner))
    for key in ATTACHED, *_COPY_HOOKS:
        state.pop(key, None)
    unshadow_methods(state)


def is_callable(module: nn.Module) -> bool:
    """False for a mere holder of modules, such as a `ModuleList`."""
    return (
        isinstance(module, torch.jit.ScriptModule) or type(module).forward is not nn.Module.forward
    )


def has_own_forward(module: nn.Module) -> bool:
    """Whether this instance was given a `forward` that is neither ours nor a known wrapper."""
    return _inner_of(module, innermost(module)) is not None


def runs_forward_of(module: nn.Module, *classes: type[nn.Module]) -> bool:
    """Whether the module's `forward` is that of one of `classes`, as its library wrote it."""
    for cls in classes:
        if isinstance(module, cls) and type(module).forward is cls.forward:
            return is_unpatched(cls) and not has_own_forward(module)
    return False


@dataclasses.dataclass(frozen=True)
class Unbindable:
    """A `forward` that someone else set on the instance, and that takes no module argument."""

    forward: Call
    __reduce__ = reduce_by_id

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)


def _function_of(module: nn.Module, slot: Slot) -> Any:
    """What `slot` holds, as a function of the module."""
    value = slot.get()
    if value is None:
        return type(module).forward
    if not slot.is_bound:
        return value
    if isinstance(value, MethodType) and value.__self__ is module:
        return value.__func__
    is_ours = isinstance(value, functools.partial) and is_entry(value.func)
    # An entry that is bound to another module is ours too if this one has steps: a shallow copy has
    # brought it along.
    if is_ours and (value.args[0] is module or ATTACHED in vars(module)):
        return value.func
    return Unbindable(value)


def _inner_of(module: nn.Module, slot: Slot) -> Inner:
    function = _function_of(module, slot)
    inner: Inner = function.inner if is_entry(function) else function
    return None if inner is type(module).forward else inner


def _bound(module: nn.Module, inner: Inner) -> Call:
    if isinstance(inner, Unbindable):
        return inner.forward
    return MethodType(inner or type(module).forward, module)


def _link(module: nn.Module, inner: Inner, slots: list[Slot]) -> None:
    """Put our `forward` in each of these places that would otherwise end up calling `inner`."""
    forward = Forward(module, inner)
    for slot in slots:
        if _inner_of(module, slot) == inner:
            slot.set(forward if slot.is_bound else forward.func)


class Forward(functools.partial[Any]):
    """Acts as a bound method. A real one would lose its steps when pickled.

    It is a `partial` because accelerate binds those anew when it makes a shallow copy.
    """

    def __new__(cls, module: nn.Module | None = None, inner: Inner = None) -> "Forward":
        if module is None:
            # Unpickling goes on to __setstate__.
            return super().__new__(cls, run_steps)
        return super().__new__(cls, entry_for(module, inner), module)

    def __reduce__(self) -> tuple[Any, ...]:
        return by_id(Forward), (), {"module": self.__self__, "inner": vars(self.func)["inner"]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        module, inner = state["module"], state.get("inner")
        if "steps" in state:
            # Stored by 0.1.0, where this object held the steps.
            inner = _inner_of(module, Slot(state, "previous"))
            if state["steps"]:
                vars(module)[ATTACHED] = upgraded(module, inner, state["steps"])
                _follow_copies(module)
        super().__setstate__((entry_for(module, inner), (module,), {}, None))  # type: ignore[misc]

    def replicate(self) -> nn.Module:
        """Only for pickles from 0.1.0, which refer to this method."""
        return _replicate(self.__self__)

    @property
    def __self__(self) -> nn.Module:
        module: nn.Module = self.args[0]
        return module

    @property
    def __signature__(self) -> inspect.Signature:
        # Not __wrapped__, which accelerate's unwrap_model would follow past our steps.
        return inspect.signature(_bound(self.__self__, vars(self.func)["inner"]))

    def __getattr__(self, name: str) -> Any:
        if name == "__func__":
            # accelerate unbinds a forward, wraps it and binds it again.
            return self.func
        if name in ("__name__", "__qualname__", "__code__"):
            return getattr(type(self.__self__).forward, name)
        raise AttributeError(
            f"An optimised module's forward has no {name}. For a tool that needs a plain method, "
            "such as torch.jit.script, call modelkit.amp.restore(model) first."
        )


def _follow_copies(module: nn.Module) -> None:
    """Make copies and DataParallel replicas of `module` bind `forward` to themselves.

    `copy.copy` and DataParallel copy `__dict__`, whose `forward` is bound to the original. Both
    look their copying method up on the instance, so it can be replaced without touching the class.
    """
    vars(module)[REPLICATE] = Partial(_replicate, module)
    vars(module)["__reduce_ex__"] = Partial(_reduce, module)
    shadow_methods(module)


def _reduce(module: nn.Module, protocol: int) -> Any:
    reduced: Any = type(module).__reduce_ex__(module, max(protocol, 2))
    create, args, state, *rest = tuple(reduced) + (None,) * (3 - len(reduced))
    if create is not vars(copyreg)["__newobj__"] or not isinstance(state, dict):
        return reduced
    state = {key: value for key, value in state.items() if key not in _COPY_HOOKS}
    unshadow_methods(state)
    for key in OWN_KEYS:
        # accelerate may have bound our function in a way that cannot be pickled.
        if is_entry(entry := _function_of(module, Slot(state, key))):
            state[key] = Forward(module, entry.inner)
    return by_id(blank), args, state, *rest


def blank(cls: type[nn.Module], *args: Any) -> nn.Module:
    """An empty module that binds our `forward` to itself once it is given its state."""
    module = cls.__new__(cls, *args)
    own = vars(module)

    def fill(state: dict[str, Any]) -> None:
        del own["__setstate__"]
        module.__setstate__(state)  # type: ignore[no-untyped-call]
        if ATTACHED in own:
            if not isinstance(own[ATTACHED], Attached):
                own[ATTACHED] = upgraded(module, *own[ATTACHED])
            _link(module, own[ATTACHED][0], [Slot(own, key) for key in OWN_KEYS if key in own])
            _follow_copies(module)

    own["__setstate__"] = fill
    return module


def _replicate(module: nn.Module) -> nn.Module:
    replica: nn.Module = getattr(type(module), REPLICATE)(module)
    state = vars(replica)
    for key in _COPY_HOOKS:
        state.pop(key, None)
    if is_entry(entry := _function_of(module, Slot(state, "forward"))):
        state["forward"] = _weakly_bound(entry, replica)
    for name in unshadow_methods(state):
        state[name] = _weakly_bound(functools.partial(run_method, name, None), replica)
    return replica


def _weakly_bound(entry: Call, replica: nn.Module) -> Call:
    """A `forward` that does not keep its replica alive.

    DataParallel makes new replicas for each batch. In a reference cycle, their copies of the
    weights would pile up until the next garbage collection.
    """
    reference = weakref.ref(replica)

    def forward(*args: Any, **kwargs: Any) -> Any:
        module = reference()
        if module is None:
            raise ReferenceError(
                "The forward of an optimised module outlived its DataParallel replica. Keep the "
                "module itself: call checkpoint(block, x), not checkpoint(block.forward, x)."
            )
        return entry(module, *args, **kwargs)

    vars(forward)["__wrapped__"] = MethodType(entry, weakref.proxy(replica))
    return forward
