"""Run a forward pass by CUDA's rules, on tensors that have shapes and no data."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._modules.fsdp import is_sharded
from modelkit._modules.policies import hook_states
from modelkit._modules.walk import walk
from modelkit._torch.operators import OpMode, no_dispatch_modes
from modelkit._torch.simulation import (
    NEEDS_VALUES,
    as_with_a_gpu,
    attention_kernel,
    can_fake_a_missing_gpu,
    fake_mode,
    fake_on_cuda,
)
from modelkit.amp._ops import is_ordinary

_FIX = "Audit it on a real GPU, or leave simulate out."


class _NoFakeTensor(Exception):
    """torch cannot fake a tensor of this kind."""


class _UnknownAutocast(Exception):
    """torch has turned a CUDA autocast off, and has not recorded whether it was asked to be on."""


def _refuse_unknown_autocast() -> None:
    raise _UnknownAutocast


def check_possible(model: nn.Module) -> None:
    """Raise if this build of torch cannot simulate a GPU, or if `model` cannot be simulated.

    This must be checked first, because torch aborts the process where it cannot fake a GPU.
    """
    if torch.version.cuda is None and torch.version.hip is None:
        raise RuntimeError(
            f'simulate="cuda" needs a CUDA build of torch, though no GPU, and {torch.__version__} '
            "is not one. Install the default Linux build from PyPI, or leave simulate out."
        )
    if not (torch.cuda.is_available() or can_fake_a_missing_gpu()):
        raise RuntimeError(
            f'Without a GPU, simulate="cuda" needs torch 2.10 or newer, and this is '
            f"{torch.__version__}. Upgrade torch, or leave simulate out."
        )
    for name, module in walk(model, unwrap=True):
        if is_sharded(module) or hook_states(module) or isinstance(module, torch.jit.ScriptModule):
            raise ValueError(
                f"{name or type(module).__name__} is sharded, offloaded or scripted, so it "
                "cannot be simulated. Audit the model before that step, or leave simulate out."
            )


class SimulatedGpu:
    """Runs a pass on a GPU that need not be there. `RealDevice` has the same methods."""

    type = "cuda"

    def __init__(self, dtype: torch.dtype) -> None:
        # All passes share one mode, since a cache may hand a tensor from one to the next.
        self.dtype, self.mode = dtype, fake_mode()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.mode, _RealOnTheCpu(), contextlib.ExitStack() as contexts:
            if not torch.cuda.is_available():
                contexts.enter_context(as_with_a_gpu(_attention, _refuse_unknown_autocast))
            is_half = self.dtype != torch.float32
            with torch.autocast("cuda", self.dtype if is_half else None, is_half):
                yield

    def weight(self, tensor: Tensor) -> Tensor:
        if not is_ordinary(tensor) or tensor.is_quantized:
            raise _NoFakeTensor
        return fake_on_cuda(self.mode, tensor)

    input = weight

    def end_pass(self) -> None:
        """A simulation shares no memory with the model."""


class _RealOnTheCpu(OpMode):
    """Run CPU ops that involve no fake tensor with real values, as a machine with a GPU would.

    The model may then read such values, as layer dropping does, or keep them in a cache.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types or str(kwargs.get("device") or "cpu") != "cpu":
            return func(*args, **kwargs)
        with no_dispatch_modes():
            return func(*args, **kwargs)


def why_not_simulated(error: Exception, op: str) -> str | None:
    """What went wrong, or None if the model's own code has raised `error`.

    `op` is the torch function that raised it, if one did.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    said = str(error).strip().partition("\n")[0]
    if isinstance(error, _NoFakeTensor):
        kinds = "sparse, nested, quantised or distributed"
        return f"holds or is given a {kinds} tensor, which cannot be simulated. {_FIX}"
    if isinstance(error, _UnknownAutocast):
        return (
            'enters a torch.autocast("cuda") that was made before the audit, such as a decorator. '
            "Without a GPU, torch does not record whether that was meant to be on. Write it as a "
            "`with` block inside the function, or audit the model on a real GPU."
        )
    if isinstance(error, NEEDS_VALUES) or ".numpy() is not supported" in said:
        return f"reads or branches on the values in a tensor, and a simulation has none. {_FIX}"
    if not torch.cuda.is_available() and " driver" in said:
        return f"calls into the GPU's driver, as recurrent layers do. {_FIX}"
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if (op or package in ("torch", "triton")) and isinstance(error, (RuntimeError, AssertionError)):
        return (
            f'cannot be simulated: on tensors without data, {op or package} raised "{said}". '
            f"{_FIX} If it fails there too, the fault is in the model or its inputs."
        )
    return None


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Choose a kernel as a recent GPU does. With no GPU to ask, torch takes the unfused one."""
    width = q.shape[-1]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype)
    if q.dim() == 4 and q.dtype != torch.float64 and all(t.stride(-1) == 1 for t in (q, k, v)):
        if mask is None and q.dtype != torch.float32 and v.shape[-1] == width <= 256:
            flash = attention_kernel("flash_attention")
            return flash(q, k, v, dropout_p, is_causal, scale=scale)[0]
        if width * q.element_size() % 16 == 0 and q.shape[1] == k.shape[1]:
            bias = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
            efficient = attention_kernel("efficient_attention")
            return efficient(q, k, v, bias, True, dropout_p, is_causal, scale=scale)[0]
    unfused = attention_kernel("attention_math")
    return unfused(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
