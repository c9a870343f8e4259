"""Allocate the results and launch the kernels. `kernels` describes the tables.

`kind`, `leak` and `slope` are those of an `Activation`.
"""

import functools
import importlib
import warnings
from typing import Any

import torch
from torch import Tensor

from modelkit.amp._fused.plan import Launch, plan_for

DEVICE_TYPE = "cuda"
"""Where kernels run. Tests put Triton's interpreter on the CPU."""
failure: str | None = None
"""Why a kernel was given up. After that none is launched again."""


class KernelError(RuntimeError):
    """A kernel could not be compiled or launched. The caller computes with torch's ops instead."""


def give_up(reason: str) -> None:
    global failure
    if failure is None:
        failure = reason
        warnings.warn(
            "fused=True cannot use its kernels, which need Triton and a C compiler. The norms take "
            f"the ordinary path, as with fused=False. The cause was {reason}",
            stacklevel=1,
        )


def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    slope: Tensor | None,
    groups: int,
    eps: float,
    kind: str,
    leak: float,
) -> tuple[Tensor, Tensor]:
    """The activated norm of `x`, and the table of its statistics."""
    x = dense(x)
    plan, activation = plan_for(x.shape, groups, not x.is_contiguous()), _flat(slope, leak, kind)
    y, statistics = torch.empty_like(x), table(x, 4)
    with torch.cuda.device(x.get_device()):
        if plan.whole is not None:
            _run("forward_whole", plan.whole, x, y, statistics, weight, bias, eps, *activation)
        else:
            parts = table(x, 3 * plan.splits)
            _run("forward_sums", plan.sums, x, parts)
            _run("forward_finish", plan.finish, parts, statistics, weight, bias, eps)
            _run("forward_apply", plan.apply, x, y, statistics, *activation)
    return y, statistics


def norm_again(
    x: Tensor, statistics: Tensor, slope: Tensor | None, groups: int, kind: str, leak: float
) -> Tensor:
    """The activated norm of `x`, from its statistics."""
    x = dense(x)
    plan, y = plan_for(x.shape, groups, not x.is_contiguous()), torch.empty_like(x)
    with torch.cuda.device(x.get_device()):
        _run("forward_apply", plan.apply, x, y, statistics, *_flat(slope, leak, kind))
    return y


def norm_backward(
    x: Tensor,
    dy: Tensor,
    statistics: Tensor,
    slope: Tensor | None,
    groups: int,
    kind: str,
    leak: float,
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and the table with each sample's share of the other gradients."""
    x = dense(x)
    if dy.stride() != x.stride():
        dy = torch.empty_like(x).copy_(dy)
    plan, activation = plan_for(x.shape, groups, not x.is_contiguous()), _flat(slope, leak, kind)
    dx, shares, is_learnt = torch.empty_like(x), table(x, 5), slope is not None
    arguments = x, dy, dx, statistics, shares, *activation
    with torch.cuda.device(x.get_device()):
        if plan.whole is not None:
            _run("backward_whole", plan.whole, *arguments, LEARNT=is_learnt)
        else:
            parts = table(x, 3 * plan.splits)
            _run(
                "backward_sums", plan.sums, x, dy, statistics, parts, *activation, LEARNT=is_learnt
            )
            _run("backward_finish", plan.finish, parts, statistics, shares)
            _run("backward_apply", plan.apply, *arguments)
    return dx, shares


def dense(x: Tensor) -> Tensor:
    """`x` if it fills its memory with channels first or last, or else a copy that does."""
    if x.is_contiguous() or x.stride(1) != 1:
        return x.contiguous()
    last = x.movedim(1, -1)
    return x if last.is_contiguous() else last.contiguous().movedim(-1, 1)


def table(x: Tensor, rows: int) -> Tensor:
    samples, channels = x.shape[:2]
    return x.new_empty((samples, rows, channels), dtype=torch.float32)


def _flat(slope: Tensor | None, leak: float, kind: str) -> tuple[Any, ...]:
    """The kernels' SLOPE, STRIDE, leak and ACT."""
    return slope, int(slope is not None and slope.numel() > 1), leak, kind


def _run(name: str, launch: Launch, *arguments: Any, **constants: Any) -> None:
    if failure is None:
        try:
            _kernel(name)[launch.grid](*arguments, *launch.sizes, **constants)
            return
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # Triton compiles anew for another tile or activation, so this can happen at any step.
            give_up(f"{type(error).__name__}: {error}")
    raise KernelError(failure)


@functools.cache
def _kernel(name: str) -> Any:
    return getattr(importlib.import_module("modelkit.amp._fused.kernels"), name)
