"""Put steps around one module's `forward`, in a way that survives copying, and take them off.

Hooks cannot replace a computation, and a swapped class clashes with FSDP2 and parametrisations,
which swap it too. So the module holds its steps as data, and its `forward` becomes a function that
looks them up on whichever module it is bound to. Whoever has wrapped, unbound or copied that
function therefore runs that module's weights, with its current steps.
"""

import copyreg
import dataclasses
import functools
import inspect
import weakref
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from modelkit._stored import by_id, reduce_by_id
from modelkit._torch.modules import REPLICATE
from modelkit.amp._steps.attached import ATTACHED, Attached, Call, Inner, Step, steps_of
from modelkit.amp._steps.slots import OWN_KEYS, Slot, all_slots, innermost

__all__ = ["Call", "Step", "attach", "detach", "has_own_forward", "is_callable", "steps_of"]

# What _follow_copies puts on a module, and the attribute in which 0.1.0 held the steps.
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
        if is_own and _is_entry(entry := _function_of(module, slot)):
            if entry.inner is None and slot.holder is state and slot.key == "forward":
                del state["forward"]
            else:
                slot.set(_bound(module, entry.inner))
    for key in ATTACHED, *_COPY_HOOKS:
        state.pop(key, None)


def is_callable(module: nn.Module) -> bool:
    """False for a mere holder of modules, such as a `ModuleList`."""
    return (
        isinstance(module, torch.jit.ScriptModule) or type(module).forward is not nn.Module.forward
    )


def has_own_forward(module: nn.Module) -> bool:
    """Whether this instance was given a `forward` that is neither ours nor a known wrapper."""
    return _inner_of(module, innermost(module)) is not None


def _run(
    module: nn.Module, steps: tuple[Step, ...], last: Call, /, *args: Any, **kwargs: Any
) -> Any:
    # A partial costs the host less than a closure does.
    call = functools.partial(last, module)
    for step in reversed(steps):
        call = functools.partial(step, module, call)
    return call(*args, **kwargs)


def _entry(function: Call, inner: Inner) -> Any:
    """Make an entry: the function that takes the place of `forward`, and runs the steps.

    It is called with the module as its first argument. `function` is the class's own `forward`.
    """

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        attached = module.__dict__.get(ATTACHED)
        # If we attached steps, an unknown library wrapped our entry, and we attached again, a call
        # passes through two entries. Only the one that was attached last runs the steps.
        steps = attached[1] if attached is not None and attached[0] is inner else ()
        if inner is not None:
            return _run(module, steps, inner, *args, **kwargs)
        # The compiler cannot read type(module).forward if the class is marked allow_in_graph, as
        # diffusers' are. So it gets the function that was captured when the entry was made.
        last = function if torch.compiler.is_compiling() else type(module).forward
        return _run(module, steps, last, *args, **kwargs)

    # The compiler limits recompilations per code object, so classes must not share one.
    name = getattr(function, "__qualname__", "forward")
    forward.__code__ = forward.__code__.replace(co_name=name)
    vars(forward).update(inner=inner, __signature__=inspect.signature(function))
    return forward


_class_entry = functools.lru_cache(maxsize=1024)(_entry)


def _entry_for(module: nn.Module, inner: Inner) -> Any:
    return (_class_entry if inner is None else _entry)(type(module).forward, inner)


def _is_entry(function: Any) -> bool:
    is_ours = isinstance(function, FunctionType) and function.__globals__ is globals()
    return is_ours and hasattr(function, "inner")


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
    is_ours = isinstance(value, functools.partial) and _is_entry(value.func)
    # An entry that is bound to another module is ours too if this one has steps: a shallow copy has
    # brought it along.
    if is_ours and (value.args[0] is module or ATTACHED in vars(module)):
        return value.func
    return Unbindable(value)


def _inner_of(module: nn.Module, slot: Slot) -> Inner:
    function = _function_of(module, slot)
    inner: Inner = function.inner if _is_entry(function) else function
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
            return super().__new__(cls, _run)
        return super().__new__(cls, _entry_for(module, inner), module)

    def __reduce__(self) -> tuple[Any, ...]:
        return by_id(Forward), (), {"module": self.__self__, "inner": vars(self.func)["inner"]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        module, inner = state["module"], state.get("inner")
        if "steps" in state:
            # Stored by 0.1.0, where this object held the steps.
            inner = _inner_of(module, Slot(state, "previous"))
            if state["steps"]:
                vars(module)[ATTACHED] = Attached(inner, state["steps"])
                _follow_copies(module)
        super().__setstate__((_entry_for(module, inner), (module,), {}, None))  # type: ignore[misc]

    def replicate(self) -> nn.Module:
        """A pickle from 0.1.0 names this."""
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
    """`copy.copy` and DataParallel copy `__dict__`, whose `forward` is bound to the original.

    Both look their method up on the instance, so it can be replaced without touching the class.
    """
    vars(module)[REPLICATE] = functools.partial(_replicate, module)
    vars(module)["__reduce_ex__"] = functools.partial(_reduce, module)


def _reduce(module: nn.Module, protocol: int) -> Any:
    reduced: Any = type(module).__reduce_ex__(module, max(protocol, 2))
    create, args, state, *rest = tuple(reduced) + (None,) * (3 - len(reduced))
    if create is not vars(copyreg)["__newobj__"] or not isinstance(state, dict):
        return reduced
    state = {key: value for key, value in state.items() if key not in _COPY_HOOKS}
    for key in OWN_KEYS:
        # accelerate may have bound our function in a way that cannot be pickled.
        if _is_entry(entry := _function_of(module, Slot(state, key))):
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
            # Releases up to 0.3.0 stored a plain tuple.
            own[ATTACHED] = Attached(*own[ATTACHED])
            _link(module, own[ATTACHED][0], [Slot(own, key) for key in OWN_KEYS if key in own])
            _follow_copies(module)

    own["__setstate__"] = fill
    return module


def _replicate(module: nn.Module) -> nn.Module:
    replica: nn.Module = getattr(type(module), REPLICATE)(module)
    state = vars(replica)
    for key in _COPY_HOOKS:
        state.pop(key, None)
    if _is_entry(entry := _function_of(module, Slot(state, "forward"))):
        state["forward"] = _weakly_bound(entry, replica)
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
