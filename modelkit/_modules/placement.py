"""Which dtype and device a module wants, read from the first policy or tensor that can tell."""

from types import EllipsisType
from typing import Any, Literal, TypeVar, overload

import torch
from torch import nn

from modelkit._modules.classes import is_a
from modelkit._modules.declared import (
    Declaration,
    declared_adapters,
    declared_float32,
    is_declared,
    is_lora,
)
from modelkit._modules.fsdp import fsdp2_groups, shard_of, sharded_device
from modelkit._modules.graphs import graph_tensors
from modelkit._modules.policies import KEPT, cast_policy, offload_device
from modelkit._modules.quantised import can_compute, held_dtype, is_packed, quantised_layer
from modelkit._modules.walk import own_attributes, own_buffers, own_parameters, walk
from modelkit._modules.wrappers import check_module
from modelkit._torch.modules import child_slots

Kind = Literal["compute", "storage"]
T = TypeVar("T")

# The kinds of tensor that can answer. Each is searched through the whole model before the next.
_TENSOR_KINDS = (own_parameters, own_buffers, own_attributes, graph_tensors)
# The names of torch's classes. _NormBase is the base of BatchNorm and InstanceNorm.
_NORMS = ("LayerNorm", "RMSNorm", "GroupNorm", "_NormBase")
_LAYERS = ("Linear", "_ConvNd", "Embedding", "MultiheadAttention", *_NORMS)


@overload
def module_dtype(
    module: nn.Module, *, kind: Kind = "compute", default: EllipsisType = ...
) -> torch.dtype: ...
@overload
def module_dtype(module: nn.Module, *, kind: Kind = "compute", default: T) -> torch.dtype | T: ...
def module_dtype(module: nn.Module, *, kind: Kind = "compute", default: Any = ...) -> Any:
    """Return the dtype that a module's inputs should have, or with `kind="storage"`, that it holds.

    A cast policy met on the way wins, such as FSDP's or a layerwise casting hook's. Otherwise the
    first layer with an ordinary floating parameter decides, then buffers, then plain tensor
    attributes. Autocast is ignored. With nothing to go on, return `default` or raise a ValueError.

    Float32 weights are passed over if `amp.cast` kept them, if the model or PEFT declares them, or
    if `lora_a`, `lora_b`, `lora_down` or `lora_up` are words of their name. A layer whose `weight`
    is quantised gives the dtype that it stands for. No other name matters.

    Compiled code cannot ask about a scripted, traced or frozen module, or FSDP1 without
    `use_orig_params`. On torch 2.7 and 2.8, `fullgraph=True` also raises for an exported module,
    and for one with no parameter or buffer.

    Args:
        module: A model or a part of one, in any wrappers.
        kind: `"compute"` for the dtype that its inputs should have, or `"storage"` for the one
            that its weights are held in.
        default: What to return if the module holds no floating tensor.

    Returns:
        The dtype, or `default`.

    Raises:
        ValueError: Nothing in the module can tell and there is no `default`, or `kind` is unknown.
        TypeError: `module` is no `nn.Module`.

    Examples:
        >>> module_dtype(nn.DataParallel(nn.Linear(2, 2).half()))
        torch.float16
        >>> module_dtype(nn.ReLU(), default=torch.float32)
        torch.float32
    """
    _check_arguments(module, kind)
    dtype = _find_dtype(module, compute=kind == "compute")
    if dtype is not None:
        return dtype
    if default is ...:
        lacking = "tensor" if kind == "storage" else "floating tensor of 16 bits or more"
        raise ValueError(
            f"{type(module).__name__} holds no {lacking}, so it has no {kind} dtype. "
            "Pass default=torch.float32, or whichever dtype it should count as."
        )
    return default


@overload
def module_device(
    module: nn.Module, *, kind: Kind = "compute", default: EllipsisType = ...
) -> torch.device: ...
@overload
def module_device(module: nn.Module, *, kind: Kind = "compute", default: T) -> torch.device | T: ...
def module_device(module: nn.Module, *, kind: Kind = "compute", default: Any = ...) -> Any:
    """Return the device that a module's inputs go to, or with `kind="storage"`, that it is on.

    A placement policy met on the way wins, such as FSDP's or an offloading hook's. Otherwise
    parameters decide, then buffers, then plain tensor attributes. With nothing to go on, return
    `default` or raise a ValueError.

    Args:
        module: A model or a part of one, in any wrappers.
        kind: `"compute"` for the device that its inputs should be on, or `"storage"` for the one
            that its weights are on.
        default: What to return if the module holds no tensor.

    Returns:
        The device, or `default`.

    Raises:
        ValueError: Nothing in the module can tell and there is no `default`, or `kind` is unknown.
        TypeError: `module` is no `nn.Module`.

    Examples:
        >>> module_device(nn.Linear(2, 2, device="meta"))
        device(type='meta')
    """
    _check_arguments(module, kind)
    device = _find_device(module, compute=kind == "compute")
    if device is not None:
        return device
    if default is ...:
        raise ValueError(
            f"{type(module).__name__} holds no tensor, so it has no device. "
            'Pass default=torch.device("cpu"), or whichever device it should count as.'
        )
    return default


def _check_arguments(module: object, kind: object) -> None:
    check_module(module)
    if kind not in ("compute", "storage"):
        raise ValueError(f'kind must be "compute" or "storage", but got {kind!r}.')


def _find_dtype(root: nn.Module, *, compute: bool) -> torch.dtype | None:
    for members in _TENSOR_KINDS:
        # Fallbacks for a model with no ordinary floating tensor of this kind, best first: the dtype
        # that a quantised layer stands for, that of a tensor which is float32 on purpose, and an
        # integer dtype.
        logical = kept_dtype = integer = None
        # A loose parameter, such as a positional embedding, answers only if the walk leaves the
        # modules under the prefix `scope` without meeting a layer.
        loose, scope = None, ""
        declared: list[Declaration] = []
        shards: list[Any] = []
        for path, module in walk(root, unwrap=True):
            if loose is not None and not f"{path}.".startswith(scope):
                return loose
            layer = None
            if members is own_parameters:
                if compute and (policy := cast_policy(module)) is not None:
                    return policy
                layer = quantised_layer(module)
                shards += [] if compute else fsdp2_groups(module)
            if layer is not None:
                if not compute or layer.is_fixed:
                    return layer.logical if compute else layer.held
                # This quantised layer accepts inputs of any dtype, so go on to the layers after it.
                logical = logical or layer.logical
            declared += declared_float32(path, module) + declared_adapters(path, module)
            kept_by_cast = module.__dict__.get(KEPT, ())
            for key, tensor in members(module):
                if tensor is None:
                    continue
                stored = shard_of(tensor, shards)
                dtype = stored.dtype
                if not (can_compute(dtype) if compute else _is_floating(dtype)):
                    integer = integer or (None if compute else dtype)
                elif (
                    layer is not None
                    or key in kept_by_cast
                    or (dtype == torch.float32 and _stays_float32(path, key, declared))
                ):
                    kept_dtype = kept_dtype or dtype
                elif loose is not None and loose.itemsize == 2 and _is_wide_norm(module, dtype):
                    # Norms are often left in float32 beside half weights, so this one cannot tell.
                    break
                elif members is not own_parameters or _is_layer(module):
                    return dtype if compute else held_dtype(stored)
                elif loose is None:
                    loose, scope = dtype if compute else held_dtype(stored), _scope(module, path)
        if guess := loose or logical or kept_dtype or integer:
            return guess
    return None


def _stays_float32(path: str, key: str, declared: list[Declaration]) -> bool:
    """Whether a tensor would be float32 even in a half-precision model."""
    name = f"{path}.{key}" if path else key
    return is_declared(name, declared) or is_lora(name)


def _is_wide_norm(module: nn.Module, dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and is_a(module, "torch.nn", *_NORMS)


def _is_layer(module: nn.Module) -> bool:
    """False if its own parameters are loose ones, such as positions or a logit scale.

    A module with children counts as a layer only if it is one of torch's, as `MultiheadAttention`
    is, or a subclass of `Linear` that holds an adapter.
    """
    if child_slots(module):
        return is_a(module, "torch.nn", *_LAYERS)
    return not isinstance(module, (nn.ParameterList, nn.ParameterDict))


def _scope(module: nn.Module, path: str) -> str:
    """The name prefix of the modules whose layers take precedence over a loose parameter."""
    holder = path if child_slots(module) else path.rpartition(".")[0]
    return f"{holder}." if holder else ""


def _find_device(root: nn.Module, *, compute: bool) -> torch.device | None:
    for members in _TENSOR_KINDS:
        first = None
        shards: list[Any] = []
        for _, module in walk(root):
            if members is own_parameters:
                shards += [] if compute else fsdp2_groups(module)
                if compute and (device := _execution_device(module)) is not None:
                    return device
                if is_packed(module):
                    # torch.ao's packed weights are no tensors, and exist only on the CPU.
                    return torch.device("cpu")
            for _, tensor in members(module):
                if tensor is not None:
                    if _is_floating(tensor.dtype):
                        return shard_of(tensor, shards).device
                    first = first or tensor.device
        if first is not None:
            return first
    return None


def _execution_device(module: nn.Module) -> torch.device | None:
    device = sharded_device(module)
    if device is None:
        return offload_device(module)
    held = _find_device(module, compute=False)
    # FSDP knows its device before the weights are materialised, but cannot run there yet.
    return held if held is not None and held.type == "meta" else device


def _is_floating(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
