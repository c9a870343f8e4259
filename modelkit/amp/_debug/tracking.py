"""Know which of a model's modules is running."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from modelkit._modules.walk import walk
from modelkit._torch.modules import hooks
from modelkit._torch.operators import after_each_forward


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
        on_enter: Callable[[Running, tuple[Any, ...]], None],
        on_leave: Callable[[Running, dict[str, Any], Any], None],
    ) -> Iterator[None]:
        """Keep `running` up to date, and run compiled code eagerly so that its modules are seen.

        `on_enter` gets a call's args before the call is added to `running`. `on_leave` gets its
        kwargs and output after it is removed, or neither if the call raised.
        """
        names = {_identity(module): name for name, module in walk(model, unwrap=True)}

        def enter(module: nn.Module, args: Any) -> None:
            if (name := names.get(_identity(module))) is not None:
                on_enter(place := Running(name, module), args)
                self.running.append(place)

        def leave(module: nn.Module, args: Any, kwargs: Any = None, output: Any = None) -> None:
            if self.running and self.running[-1].module is module:
                on_leave(self.running.pop(), kwargs or {}, output)

        # Hooks on the modules themselves would switch off fast paths, and so change the result.
        with (
            torch.compiler.set_stance("force_eager"),
            warnings.catch_warnings(),
            register_module_forward_pre_hook(enter),
            after_each_forward(leave),
        ):
            warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
            try:
                yield
            finally:
                # After a KeyboardInterrupt, torch calls no hook.
                while self.running:
                    on_leave(self.running.pop(), {}, None)


def _identity(module: nn.Module) -> int:
    """Equal for a module and its DataParallel replicas, which share its dict of hooks."""
    return id(hooks(module, "forward"))
