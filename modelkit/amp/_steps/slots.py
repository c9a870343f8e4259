"""Find the places where accelerate and diffusers keep the `forward` that they have wrapped.

Our steps go beneath their wrappers, whichever came first. There they see accelerate's autocast and
the weights that an offload hook has fetched, and they stay when a wrapper is taken off.
"""

import functools
from collections.abc import Iterator
from types import CellType, MethodType
from typing import Any, NamedTuple

from torch import nn

from modelkit._modules.classes import is_a

OWN_KEYS = ("forward", "_old_forward", "_original_forward")
"""The attributes in which a module holds a `forward`. accelerate sets the last two."""


class Slot(NamedTuple):
    """A place where a `forward` is stored: `holder[key]`."""

    holder: dict[str, Any]
    key: str
    is_bound: bool = True
    """False if what it holds is called with the module as its first argument."""
    cell: CellType | None = None
    """A closure's reference to the same thing. Copies of the module share it."""

    def get(self) -> Any:
        return self.holder.get(self.key)

    def set(self, value: Any) -> None:
        self.holder[self.key] = value
        if self.cell is not None:
            self.cell.cell_contents = value


def innermost(module: nn.Module) -> Slot:
    """The slot that a call of `module` reaches once it has passed all known wrappers."""
    return _descend(module, Slot(vars(module), "forward"))


def all_slots(module: nn.Module) -> Iterator[Slot]:
    """The innermost slot, and those that may take its place when a wrapper is removed."""
    state = vars(module)
    starts = [Slot(state, key) for key in OWN_KEYS if key == "forward" or key in state]
    # accelerate's unwrap_model goes by what each hook says that it has wrapped.
    hook = state.get("forward")
    while isinstance(hook, functools.partial) and "__wrapped__" in vars(hook):
        starts.append(Slot(vars(hook), "__wrapped__"))
        hook = starts[-1].get()
    for slot in *starts, _under_diffusers_hooks(module):
        if slot is not None:
            yield _descend(module, slot)


def _descend(module: nn.Module, slot: Slot) -> Slot:
    seen = []
    while (below := _below(module, slot)) is not None and below.get() not in seen:
        slot = below
        seen.append(slot.get())
    return slot


def _below(module: nn.Module, slot: Slot) -> Slot | None:
    wrapper = slot.get()
    if isinstance(wrapper, functools.partial):
        origin = getattr(wrapper.func, "__module__", None)
        if origin == "accelerate.hooks" and "_old_forward" in vars(module):
            return Slot(vars(module), "_old_forward")
        if origin == "diffusers.hooks.hooks":
            return _under_diffusers_hooks(module)
    converter: Any = getattr(wrapper, "__wrapped__", None)
    if is_a(converter, "accelerate", "ConvertOutputsToFp32"):
        # `prepare` decorates the forward with torch.autocast, which holds it only in a closure.
        decorated = converter.model_forward
        is_bound = slot.is_bound and not isinstance(wrapper, MethodType)
        for cell in getattr(decorated, "__closure__", None) or ():
            if cell.cell_contents is getattr(decorated, "__wrapped__", None):
                return Slot(vars(decorated), "__wrapped__", is_bound, cell)
    return None


def _under_diffusers_hooks(module: nn.Module) -> Slot | None:
    registry = vars(module).get("_diffusers_hook")
    if registry is None or not registry._fn_refs:
        return None
    first = vars(registry._fn_refs[0])
    return Slot(first, "forward" if first["original_forward"] is None else "original_forward")
