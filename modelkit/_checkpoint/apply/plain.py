"""The weights that need nothing but a copy, and so no call of torch's loader."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from modelkit._checkpoint.apply.sharded import own_shard
from modelkit._checkpoint.memory import computed, described, is_dense, is_dtensor
from modelkit._checkpoint.plan.loaders import lies_in
from modelkit._checkpoint.plan.plan import Plan


def plain_keys(plan: Plan, values: Mapping[str, Any]) -> set[str]:
    """Those of `values` that can be copied without torch's loader."""
    old, paths = plan.target.values, plan.target.loaders.paths
    return {
        name
        for first, names in plan.weights.items()
        if first in values and _cannot_fail(described(values[first]), old[first])
        if not any(lies_in(name, paths) for name in names)
        for name in names
    }


def _cannot_fail(new: Any, old: Any) -> bool:
    old = old.to_local() if is_dtensor(old) else old
    # A subclass of Tensor, or a mode that the user has entered, runs code of its own for the copy.
    if not (is_dense(new) and is_dense(old)) or has_torch_function((new, old)):
        return False
    is_expanded = any(
        size > 1 and not step for size, step in zip(old.shape, old.stride(), strict=True)
    )
    return not (is_expanded or old.is_inference())


def fill(targets: Mapping[str, Tensor], values: Mapping[str, Any]) -> None:
    """Copy the values straight into the model's tensors, reading deferred ones one at a time.

    torch's loader would need all of them in memory at once, and its time grows with the square of
    the number of a module's children.
    """
    with torch.no_grad():
        for name, value in values.items():
            target = targets[name]
            target.copy_(own_shard(computed(value).reshape(target.shape), target))
