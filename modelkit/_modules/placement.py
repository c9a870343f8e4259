"""Which dtype and device a module wants, read from the first policy or tensor that can tell."""

from types import EllipsisType
from typing import Any, Literal, TypeVar, overload

import torch
from torch import nn

from modelkit._modules.declared import Declaration, declared_adapters, declared_float32, is_declared
from modelkit._modules.fsdp import fsdp2_groups, shard_of, sharded_device
from modelkit._modules.graphs import graph_tensors
from modelkit._modules.layers import is_adapter, is_layer, is_norm
from modelkit._modules.policies import KEPT, cast_policy, offload_device
from modelkit._modules.quantised import can_compute, held_dtype, is_packed, quantised_layer
from modelkit._modules.walk import own_attributes, own_buffers, own_parameters, walk
from modelkit._modules.wrappers import check_module
from modelkit._torch.modules import child_slots

Kind = Literal["compute", "storage"]
T = TypeVar("T")

# The kinds of tensor that can answer. Each is searched through the whole model before the next.
_TENSOR_KINDS = (own_parameters, own_buffers, own_attributes, graph_tensors)


@overload
def module_dtype(
    module: nn.Module, *, kind: Kind = "compute", default: EllipsisType = ...
) -> torch.dtype: ...
@overload
def module_dtype(module: nn.Module, *, kind: Kind = "compute", default: T) -> torch.dtype | T: ...
def module_dtype(module: nn.Module, *, kind: Kind = "compute", default: Any = ...) -> Any:
    """Return the dtype that a module's inputs should have, or with `kind="storage"`, that it holds.

    If something casts the module, such as FSDP or a layerwise casting hook, its dtype is the
    answer. Otherwise the first layer with a floating parameter decides, and failing that a buffer
    or a plain tensor attribute. Autocast is ignored.

    Half-precision models often hold some float32 weights, so these decide only if no other does:
    those of norms and of low-rank adapters, those that `amp.cast` kept, and those that the model or
    PEFT declares. A quantised layer gives the dtype that it stands for, and never its scales'.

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
        if kind == "compute" and any(quantised_layer(part) for _, part in walk(module)):
            lacking += " but the scales of quantised weights"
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

    If something moves the module to run it, such as FSDP or an offloading hook, its device is the
    answer. Otherwise the first parameter decides, and failing that a buffer or a plain tensor
    attribute.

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
        logical = on_purpose = integer = None
        # A loose parameter is one outside any layer, such as a positional embedding. Its dtype is
        # the result only if no layer under the name prefix `scope` gives one.
        loose, scope = None, ""
        declared: list[Declaration] = []
        shards: list[Any] = []
        by_path: dict[str, nn.Module] = {}
        for path, module in walk(root, unwrap=True):
            if loose is not None and not f"{path}.".startswith(scope):
                return loose
            by_path[path] = module
            if members is own_parameters:
                if compute and (policy := cast_policy(module)) is not None:
                    return policy
                shards += [] if compute else fsdp2_groups(module)
            if (layer := quantised_layer(module)) is not None:
                if not compute or layer.is_fixed:
                    return layer.logical if compute else layer.held
                # This quantised layer accepts inputs of any dtype, so go on to the layers after it.
                logical = logical or layer.logical
                continue
            declared += declared_float32(path, module)
            if child_slots(module):
                declared += declared_adapters(path, module)
            for key, tensor in members(module):
                if tensor is None:
                    continue
                stored = shard_of(tensor, shards)
                dtype, name = stored.dtype, f"{path}.{key}" if path else key
                is_weight = members is own_parameters and is_layer(module)
                if not (can_compute(dtype) if compute else _is_floating(dtype)):
                    integer = integer or (None if compute else dtype)
                elif key in module.__dict__.get(KEPT, ()) or (
                    dtype == torch.float32
                    and (
                        is_declared(name, declared)
                        or (is_weight and _suits_half_inputs(path, by_path))
                    )
                ):
                    on_purpose = on_purpose or dtype
                elif is_weight or members is not own_parameters:
                    return dtype if compute else held_dtype(stored)
                elif loose is None:
                    loose, scope = dtype if compute else held_dtype(stored), _scope(module, path)
        if found := loose or logical or on_purpose or integer:
            return found
    return None


def _suits_half_inputs(path: str, by_path: dict[str, nn.Module]) -> bool:
    """Whether the float32 layer at `path` is of a kind that half-precision models have too."""
    parent = path.rpartition(".")[0]
    above = [parent, parent.rpartition(".")[0]] if parent else [parent]
    return is_norm(by_path[path]) or is_adapter(by_path[path], [by_path[name] for name in above])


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
