"""The weights that take nothing but a copy. That cannot fail, so they need no backup."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from modelkit._checkpoint.apply.backup import Backup, tensors_of
from modelkit._checkpoint.apply.sharded import own_shard
from modelkit._checkpoint.apply.watch import storages_in
from modelkit._checkpoint.memory import is_dense
from modelkit._checkpoint.plan.loaders import lies_in
from modelkit._checkpoint.plan.plan import Plan
from modelkit._checkpoint.read.stream import Derived, computed


def plain_keys(plan: Plan, values: Mapping[str, Any]) -> set[str]:
    old, paths = plan.target.values, plan.target.loaders.any_code
    return {
        name
        for first, names in plan.weights.items()
        if first in values and _cannot_fail(values[first], old[first])
        if not any(lies_in(name, paths) for name in names)
        for name in names
    }


def _cannot_fail(new: Any, old: Any) -> bool:
    new = new.blank if isinstance(new, Derived) else new
    # A subclass of Tensor, or a mode that the user has entered, runs code of its own for the copy.
    if not (is_dense(new) and is_dense(old)) or has_torch_function((new, old)):
        return False
    is_expanded = any(
        size > 1 and not step for size, step in zip(old.shape, old.stride(), strict=True)
    )
    return not (is_expanded or old.is_inference())


def fill(targets: Mapping[str, Tensor], items: Iterable[tuple[str, Any]]) -> None:
    """Copy the values straight into the model's tensors.

    torch's loader would need all of them in memory at once, and its time grows with the square of
    the number of a module's children.
    """
    with torch.no_grad():
        for name, value in items:
            target = targets[name]
            target.copy_(own_shard(value.reshape(()) if target.dim() == 0 else value, target))


class Postponed:
    """Puts off the plain copies until the model's own code has run and its keys are judged.

    That code may reach outside its module, as a hook does that reads a sibling's weight. A tensor
    that it touches is backed up then, and loaded if torch's loader has already passed it.
    """

    def __init__(
        self, plan: Plan, values: Mapping[str, Any], targets: Mapping[str, Tensor], backup: Backup
    ) -> None:
        self._values, self._targets, self._backup = values, targets, backup
        self.placeholders = {name: targets[name].detach() for name in values}
        """What torch's loader gets in place of the values: the model's own."""
        self._names = {id(tensor): name for name, tensor in self.placeholders.items()}
        self._untouched: dict[Any, list[Tensor]] = defaultdict(list)
        for _, module in plan.target.loaders.modules:
            for tensor in tensors_of(module):
                for storage in storages_in(tensor):
                    self._untouched[storage].append(tensor)
        self._passed: dict[Any, list[str]] = defaultdict(list)
        """A storage -> the keys in it that torch's loader has passed, and that are not loaded."""
        self.loaded: set[str] = set()

    def before_call(self, function: str, operands: tuple[Any, ...]) -> bool:
        """Whether the call is the copy of a placeholder, which is skipped."""
        name = self._names.get(id(operands[1])) if len(operands) > 1 else None
        storages = [*storages_in(operands)]
        if name is not None:
            destination = next(storages_in(operands[0]), None)
            self._passed[destination].append(name)
            if function == "copy_" and destination in self._untouched:
                return True
        for storage in storages:
            if storage in self._untouched:
                self._backup.add(self._untouched.pop(storage))
        for storage in storages:
            due = self._passed.pop(storage, [])
            fill(self._targets, ((name, computed(self._values[name])) for name in due))
            self.loaded.update(due)
        return False
