"""The one way to run a module in float32, for `optimize` and for `cast`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modelkit._tensors import map_arguments
from modelkit._torch.autograd import version_of, version_while_compiling
from modelkit.amp._autocast import HALF, without_autocast


def run_in_float32(call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call with autocast off, on float32 copies of the half tensors in the arguments.

    What the call writes to those copies, or to their lists and dicts, reaches the originals.
    """
    widened = _Widened()
    args = tuple(widened.add(value) for value in args)
    kwargs = {key: widened.add(value) for key, value in kwargs.items()}
    result = without_autocast(lambda: call(*args, **kwargs))
    widened.write_back()
    return result


class _Copy(NamedTuple):
    original: Tensor
    wide: Tensor
    version: int
    node: object


class _Widened:
    """The copies that were made for one call."""

    def __init__(self) -> None:
        self.tensors: list[_Copy] = []
        self.containers: list[tuple[Any, Any, list[Any]]] = []
        """Each list or dict that was copied, its copy, and what the copy held at first."""
        self.casts = 0

    def add(self, value: Any) -> Any:
        before = self.casts
        wide = map_arguments(self._widen, value)
        if self.casts == before:
            return value
        self._pair(value, wide)
        return wide

    def _widen(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in HALF:
            return tensor
        self.casts += 1
        for copy in self.tensors:
            if copy.original is tensor:
                return copy.wide
        if torch.compiler.is_compiling():
            wide = tensor.float()
            self.tensors.append(_Copy(tensor, wide, 0, None))
            return wide
        if torch.is_inference_mode_enabled():
            # A tensor that is made in inference mode does not count its changes.
            with torch.inference_mode(False), torch.no_grad():
                wide = tensor.float()
        else:
            wide = tensor.float()
        self.tensors.append(_Copy(tensor, wide, version_of(wide), wide.grad_fn))
        return wide

    def _pair(self, original: Any, copy: Any) -> None:
        if not isinstance(original, (list, tuple, dict)):
            return
        # torch 2.7 cannot compile `is` on dicts. Pairing a container with itself does no harm.
        if not torch.compiler.is_compiling() and original is copy:
            return
        if not isinstance(original, tuple):
            self.containers.append((original, copy, _contents(copy)))
        for pair in zip(_contents(original), _contents(copy), strict=False):
            self._pair(*pair)

    def write_back(self) -> None:
        for original, wide, version, node in self.tensors:
            if torch.compiler.is_compiling():
                if version_while_compiling(wide) > 0:
                    original.copy_(wide)
            elif version_of(wide) != version:
                # A change that autograd did not record is copied back in the same way.
                with torch.set_grad_enabled(torch.is_grad_enabled() and wide.grad_fn is not node):
                    original.copy_(wide)
        for original, copy, before in self.containers:
            after = _contents(copy)
            if len(after) != len(before) or any(
                new is not old for new, old in zip(after, before, strict=True)
            ):
                self._refill(original, copy)

    def _refill(self, original: Any, copy: Any) -> None:
        if isinstance(original, dict):
            items = {key: self._original(value) for key, value in copy.items()}
            original.clear()
            original.update(items)
        else:
            values = [self._original(value) for value in copy]
            original.clear()
            original.extend(values)

    def _original(self, value: Any) -> Any:
        for original, copy, *_ in [*self.tensors, *self.containers]:
            if value is copy:
                return original
        return value


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]
