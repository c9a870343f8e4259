"""Which of a model's modules save or load with code of their own."""

from torch import nn

from modelkit._checkpoint.save import State
from modelkit._modules.classes import is_defined_in
from modelkit._modules.patterns import lineage
from modelkit._modules.walk import walk
from modelkit._torch.modules import LOADERS, SAVERS, hooks


class Loaders:
    """Three sets of modules' paths. A module's code also affects all the modules below it."""

    def __init__(self, state: State) -> None:
        self.modules = [
            *(("", wrapper) for wrapper in state.peeled),
            *walk(state.root, remove_duplicate=False, unwrap=True),
        ]
        self.any_code: set[str] = set()
        """Where a load is more than a copy into the tensors of the state dict."""
        self.take_values: set[str] = set()
        """Where code other than torch's is handed the values, which it may change or keep."""
        self.judge_keys: set[str] = set()
        """Where such code may rename keys, resize tensors or let a key be missing."""
        for path, module in self.modules:
            before, after = (
                [hook for hook in hooks(module, kind).values() if not is_fsdp2_hook(hook)]
                for kind in ("load_state_dict_pre", "load_state_dict_post")
            )
            has_loader = overrides(module, *LOADERS)
            # The hooks of FSDP1 and of the checkpoint wrappers only deal with their own wrapping.
            is_torchs = all(is_defined_in(hook, "torch.distributed") for hook in (*before, *after))
            if has_loader or not is_torchs:
                self.judge_keys.add(path)
            if takes_values := has_loader or before or overrides(module, "set_extra_state"):
                self.take_values.add(path)
            has_saver = overrides(module, *SAVERS, "get_extra_state") or hooks(module, "state_dict")
            if takes_values or after or has_saver:
                self.any_code.add(path)


def is_fsdp2_hook(hook: object) -> bool:
    """FSDP2's hooks only prepare the shards' memory, and see no values."""
    return is_defined_in(hook, "torch.distributed.fsdp._fully_shard")


def lies_in(name: str, paths: set[str]) -> bool:
    return bool(paths) and not paths.isdisjoint(lineage(name))


def overrides(module: nn.Module, *methods: str) -> bool:
    return not vars(module).keys().isdisjoint(methods) or not all(
        is_defined_in(getattr(type(module), name), "torch.nn.modules") for name in methods
    )
