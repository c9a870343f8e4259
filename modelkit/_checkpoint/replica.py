"""A shallow copy of a model, for other libraries' code that would change the real one."""

import copy

from torch import nn

from modelkit._modules.wrappers import unwrap
from modelkit._torch.modules import child_slots


def replica_of(module: nn.Module) -> nn.Module:
    """The same tree without wrappers. It shares the tensors, but has attributes of its own."""
    replica = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(replica)[name] = copy.copy(value) if type(value) in (dict, list, set) else value
    if (children := child_slots(replica)) is not child_slots(module):
        children.update({k: replica_of(unwrap(v)) for k, v in children.items() if v is not None})
    return replica
