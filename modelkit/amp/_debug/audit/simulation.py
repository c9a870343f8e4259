"""Run a forward pass by CUDA's rules, on tensors that have shapes and no data."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor

from modelkit._modules.fsdp import is_sharded
from modelkit._modules.policies import hook_states
from modelkit._modules.walk import walk

_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


def check_possible(model: nn.Module) -> None:
    """Where torch cannot fake a GPU it aborts the process, so this has to be known first."""
    if torch.version.cuda is None and torch.version.hip is None:
        raise RuntimeError(
            f'simulate="cuda" needs a CUDA build of torch, though no GPU, and {torch.__version__} '
            "is not one. Install the default Linux build from PyPI, or leave simulate out."
        )
    if not (torch.cuda.is_available() or hasattr(torch._C, "_ensureCUDADeviceGuardSet")):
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


@contextlib.contextmanager
def simulation(dtype: torch.dtype) -> Iterator[Callable[[Tensor], Tensor]]:
    """Turn CUDA autocast on, and give a function that makes a tensor's stand-in on that device."""

    def stand_in(tensor: Tensor) -> Tensor:
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(fake, tensor.requires_grad)
        return fake.requires_grad_(tensor.requires_grad)

    with contextlib.ExitStack() as undo:
        undo.enter_context(fake_tensor.FakeTensorMode(allow_non_fake_inputs=True))
        # torch.autocast would switch itself off for want of a GPU.
        undo.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
        undo.callback(torch.set_autocast_dtype, "cuda", torch.get_autocast_dtype("cuda"))
        undo.callback(torch.autocast_decrement_nesting)
        torch.autocast_increment_nesting()
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", dtype)
        if not torch.cuda.is_available():
            library = undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
            library.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")
        yield stand_in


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
    aten, width = torch.ops.aten, q.shape[-1]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype)
    if q.dim() == 4 and q.dtype != torch.float64 and all(t.stride(-1) == 1 for t in (q, k, v)):
        if mask is None and q.dtype != torch.float32 and v.shape[-1] == width <= 256:
            flash = aten._scaled_dot_product_flash_attention
            return flash(q, k, v, dropout_p, is_causal, scale=scale)[0]
        if width * q.element_size() % 16 == 0 and q.shape[1] == k.shape[1]:
            bias = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
            efficient = aten._scaled_dot_product_efficient_attention
            return efficient(q, k, v, bias, True, dropout_p, is_causal, scale=scale)[0]
    unfused = aten._scaled_dot_product_attention_math
    return unfused(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def why_it_failed(error: Exception) -> str | None:
    """If `error` comes from simulating and not from the model, what the model did."""
    if isinstance(error, _NEEDS_VALUES) or ".numpy() is not supported" in str(error):
        return "reads or branches on the values in a tensor, and a simulation has none"
    if not torch.cuda.is_available() and " driver" in str(error):
        return "calls into the GPU's driver, as recurrent layers do"
    return None
