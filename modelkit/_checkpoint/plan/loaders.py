"""Which of a model's modules save or load with code of their own."""

from typing import Any

from torch import nn

from modelkit._checkpoint.save import State
from modelkit._modules.classes import is_defined_in
from modelkit._modules.patterns import lineage
from modelkit._torch.modules import LOADERS, SAVERS, hooks, registered_function

# The loading code in these packages touches only its own module and those below it.
_SELF_CONTAINED = ("torch", "torchvision", "transformers")


class Loaders:
    """The paths of the modules that have saving or loading code of their own.

    A module's code also affects all the modules below it, so test a name with `lies_in`.
    """

    def __init__(self, state: State) -> None:
        self.paths: set[str] = set()
        """Where a load is more than a copy into the tensors of the state dict."""
        self.key_editors: set[str] = set()
        """Where code may rename keys, resize tensors or let a key be missing."""
        self.reach: set[str] = set()
        """What that code may read or change. For code that we do not know, it is the root."""
        for path, module in state.modules:
            code = _methods(module, *LOADERS) + [
                registered_function(hook)
                for kind in ("load_state_dict_pre", "load_state_dict_post")
                for hook in hooks(module, kind).values()
                if not is_fsdp2_hook(hook)
            ]
            # The hooks of FSDP1 and of the checkpoint wrappers only deal with their own wrapping.
            if overrides(module, *LOADERS) or not _all_from(code, "torch.distributed"):
                self.key_editors.add(path)
            code += _methods(module, "set_extra_state")
            if code or overrides(module, *SAVERS, "get_extra_state") or hooks(module, "state_dict"):
                self.paths.add(path)
                self.reach.add(path if _all_from(code, *_SELF_CONTAINED) else "")


def _all_from(code: list[Any], *packages: str) -> bool:
    return all(is_defined_in(function, *packages) for function in code)


def is_fsdp2_hook(hook: object) -> bool:
    """FSDP2's hooks only prepare the shards' memory, and see no values."""
    return is_defined_in(hook, "torch.distributed.fsdp._fully_shard")


def lies_in(name: str, paths: set[str]) -> bool:
    return bool(paths) and not paths.isdisjoint(lineage(name))


def overrides(module: nn.Module, *names: str) -> bool:
    return bool(_methods(module, *names))


def _methods(module: nn.Module, *names: str) -> list[Any]:
    """The methods with these names, apart from those of torch's basic layers."""
    patched = [vars(module)[name] for name in names if name in vars(module)]
    defined = (getattr(type(module), name) for name in names)
    return patched + [method for method in defined if not is_defined_in(method, "torch.nn.modules")]
