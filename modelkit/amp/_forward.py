"""Put steps around one module's `forward`, in a way that survives copying, and take them off.

Hooks cannot replace a computation, and a swapped class clashes with FSDP2 and parametrisations,
which swap it too. So the steps go into an instance attribute, as accelerate's and diffusers' do.

A pickled model names `Forward`, its attributes and each step. None of those may move.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Call = Callable[..., Any]
Step = Callable[..., Any]
"""`step(module, call, /, *args, **kwargs)`, where `call` runs later steps and then the module."""

_HANDLE = "_modelkit_forward"
_REPLICATE = "_replicate_for_data_parallel"


class Forward:
    """Acts as a bound method. A real one would lose its steps when pickled."""

    def __init__(self, module: nn.Module, steps: tuple[Step, ...], previous: Call | None) -> None:
        self.module = module
        self.steps = steps
        self.previous = previous
        """The `forward` that the instance had, if it had one."""
        self.function = type(module).forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.__self__, 0, args, kwargs)

    def _run(self, module: nn.Module, index: int, args: Any, kwargs: Any) -> Any:
        if index < len(self.steps):

            def call(*args: Any, **kwargs: Any) -> Any:
                return self._run(module, index + 1, args, kwargs)

            return self.steps[index](module, call, *args, **kwargs)
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        # The compiler cannot look into a class that is marked allow_in_graph, as diffusers' are.
        function = self.function if torch.compiler.is_compiling() else type(module).forward
        return function(module, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.__self__, "steps": self.steps, "previous": self.previous}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Forward.__init__(self, **state)

    def replicate(self) -> nn.Module:
        """DataParallel copies `__dict__`, which would leave the replica on the original weights."""
        replica: nn.Module = getattr(type(self.__self__), _REPLICATE)(self.__self__)
        state = vars(replica)
        del state[_HANDLE], state[_REPLICATE]
        if state.get("forward") is self:
            _install(replica, _ReplicaForward(replica, self.steps, self.previous))
        return replica

    @property
    def __self__(self) -> nn.Module:
        return self.module

    @property
    def __wrapped__(self) -> Call:
        """What `inspect.signature` describes."""
        return self.previous or type(self.__self__).forward.__get__(self.__self__)

    @property
    def __func__(self) -> Call:
        """accelerate unbinds a `forward`, wraps it and binds it again."""

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self._run(module, 0, args, kwargs)

        vars(forward)["__signature__"] = inspect.signature(type(self.__self__).forward)
        return forward

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__"):
            return getattr(type(self.__self__).forward, name)
        raise AttributeError(
            f"An optimised module's forward has no {name}. For a tool that needs a plain method, "
            "such as torch.jit.script, call modelkit.amp.restore(model) first."
        )


class _ReplicaForward(Forward):
    """Holds its module weakly. In a cycle, each step's copies of the weights would pile up."""

    def __init__(self, module: nn.Module, steps: tuple[Step, ...], previous: Call | None) -> None:
        super().__init__(module, steps, previous)
        self.reference = weakref.ref(module)
        del self.module

    @property
    def __self__(self) -> nn.Module:
        module = self.reference()
        if module is None:
            raise ReferenceError(
                "The forward of an optimised module outlived its DataParallel replica. Keep the "
                "module itself: call checkpoint(block, x), not checkpoint(block.forward, x)."
            )
        return module


def _install(module: nn.Module, forward: Forward) -> None:
    vars(module).update({"forward": forward, _HANDLE: forward, _REPLICATE: forward.replicate})


def attach(module: nn.Module, steps: tuple[Step, ...]) -> None:
    _install(module, Forward(module, steps, vars(module).get("forward")))


def detach(module: nn.Module) -> None:
    state = vars(module)
    forward = state.pop(_HANDLE, None)
    if forward is not None:
        # Another library may have wrapped it since. Then it stays, and does nothing.
        forward.steps = ()
        del state[_REPLICATE]
    while isinstance(top := state.get("forward"), Forward):
        if top.previous is None:
            del state["forward"]
        else:
            state["forward"] = top.previous


def steps_of(module: nn.Module) -> tuple[Step, ...]:
    forward: Forward | None = vars(module).get(_HANDLE)
    return () if forward is None else forward.steps


def has_own_forward(module: nn.Module) -> bool:
    """Whether something else has given this instance a `forward`."""
    forward = vars(module).get("forward")
    while isinstance(forward, Forward):
        forward = forward.previous
    # Taking a hook off leaves the class's own method behind.
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward
