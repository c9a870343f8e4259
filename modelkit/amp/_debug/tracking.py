"""Know which of a model's modules is running."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from modelkit._modules.walk import walk
from modelkit._torch.modules import hooks


class Running(NamedTuple):
    name: str
    module: nn.Module

    def __str__(self) -> str:
        kind = type(self.module).__name__
        return f"{self.name} ({kind})" if self.name else kind


class CallStack(threading.local):
    """The modules of one model that are running in this thread, from the outside in."""

    def __init__(self) -> None:
        self.running: list[Running] = []

    @contextlib.contextmanager
    def following(
        self,
        model: nn.Module,
        on_start: Callable[[], None] = lambda: None,
        on_end: Callable[[Any], None] = lambda output: None,
    ) -> Iterator[None]:
        """The callbacks run as the outermost module starts and ends. Compiled parts run eagerly."""
        names = {_identity(module): name for name, module in walk(model, unwrap=True)}

        def enter(module: nn.Module, args: Any) -> None:
            if (name := names.get(_identity(module))) is not None:
                self.running.append(Running(name, module))
                if len(self.running) == 1:
                    on_start()

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            if self.running and self.running[-1].module is module:
                self.running.pop()
                if not self.running:
                    on_end(output)

        # Hooks on the modules themselves would switch off fast paths, and so change the result.
        with (
            torch.compiler.set_stance("force_eager"),
            warnings.catch_warnings(),
            register_module_forward_pre_hook(enter),
            register_module_forward_hook(leave, always_call=True),
        ):
            warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
            try:
                yield
            finally:
                # After a KeyboardInterrupt, torch calls no hook.
                if self.running:
                    self.running.clear()
                    on_end(None)


def _identity(module: nn.Module) -> int:
    """Equal for a module and its DataParallel replicas, which share its dict of hooks."""
    return id(hooks(module, "forward"))
