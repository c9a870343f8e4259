"""Run one forward pass under autocast, and sum up what it kept."""

import contextlib
import gc
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from modelkit._modules.iterators import named_parameters
from modelkit._modules.placement import module_device
from modelkit._modules.walk import own_attributes, own_buffers, own_parameters, walk
from modelkit._modules.wrappers import check_module, unwrap, without_drivers
from modelkit._tensors import find_tensors, map_tensors
from modelkit.amp._autocast import HALF
from modelkit.amp._debug.audit.advice import advise
from modelkit.amp._debug.audit.ledger import Entry, Ledger
from modelkit.amp._debug.audit.report import AuditReport, Bytes, Upcast
from modelkit.amp._debug.audit.sandbox import sandbox
from modelkit.amp._debug.audit.simulation import check_possible, simulation, why_it_failed
from modelkit.amp._debug.tracking import CallStack, Running


def audit(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dtype: torch.dtype = torch.float16,
    simulate: Literal["cuda"] | None = None,
) -> AuditReport:
    """Run `model(*args, **kwargs)` under autocast, and report what it keeps for backward.

    The model, its inputs and the random state are left as they were. `simulate="cuda"` answers for
    a GPU without needing one or computing anything.

    >>> report = audit(nn.Linear(8, 2), (torch.ones(4, 8),), dtype=torch.bfloat16)
    >>> report.saved_bytes
    {torch.bfloat16: 64}
    """
    args = (args,) if isinstance(args, Tensor) else args
    _check_arguments(model, args, kwargs, dtype, simulate)
    # DDP would wait for the other ranks, and DataParallel would run in threads that are not seen.
    model = without_drivers(model)
    if simulate:
        check_possible(model)
    device = simulate or _device_type(model, (args, kwargs))
    stack = CallStack()
    ledger = Ledger(Running("", unwrap(model)), stack)
    with contextlib.ExitStack() as contexts:
        # The ledger collects garbage twice, which need not look at what is already there.
        if not gc.get_freeze_count():
            gc.freeze()
            contexts.callback(gc.unfreeze)
        if simulate:
            # An exception's frames would hold tensors too.
            contexts.push(lambda failure, *_: None if failure else _warn_of_leaks(ledger))
        contexts.enter_context(torch.inference_mode(False))
        contexts.enter_context(torch.enable_grad())
        contexts.enter_context(stack.following(model))
        faking = simulation(dtype) if simulate else None
        stand_in = contexts.enter_context(sandbox(model, (args, kwargs), faking))
        if not simulate:
            contexts.enter_context(torch.autocast(device, dtype))
            contexts.callback(ledger.undo_writes)
        for name, module in walk(model, unwrap=True):
            for members in own_parameters, own_buffers, own_attributes:
                for _, tensor in members(module):
                    if tensor is not None:
                        ledger.add_weight(tensor, Running(name, module))
        try:
            nodes = _forward(model, (args, dict(kwargs or {})), stand_in, ledger)
        except Exception as error:
            if not simulate or (reason := why_it_failed(error)) is None:
                raise
            raise RuntimeError(
                f"{ledger.place} {reason}. Audit it on a real GPU, or leave simulate out."
            ) from error
        kept = ledger.kept_by(nodes)

    activations = [entry for entry in kept if not entry.is_weight]
    weights = [entry for entry in kept if entry.is_weight]
    return AuditReport(
        model=type(unwrap(model)).__name__,
        dtype=dtype,
        device=device,
        simulated=simulate is not None,
        saved_bytes=_by_dtype(activations),
        weight_bytes=_by_dtype(weights),
        saved_bytes_by_module=_by_module(activations),
        weight_bytes_by_module=_by_module(weights),
        upcasts=_rank_upcasts(ledger, activations),
        advice=advise(model, activations),
    )


def _check_arguments(model: Any, args: Any, kwargs: Any, dtype: Any, simulate: Any) -> None:
    check_module(model)
    if not isinstance(args, (tuple, list)) or not isinstance(kwargs, (Mapping, type(None))):
        raise TypeError(
            f"args must be a tuple and kwargs a mapping, but got {type(args).__name__} and "
            f"{type(kwargs).__name__}. Call audit(model, (x, t)), or audit(model, kwargs=batch)."
        )
    if dtype not in HALF:
        raise ValueError(f"dtype must be torch.float16 or torch.bfloat16, but got {dtype!r}.")
    if simulate not in (None, "cuda"):
        raise ValueError(f'simulate must be "cuda" or None, but got {simulate!r}.')
    for name, weight in named_parameters(model, unwrap=True):
        if is_lazy(weight):
            raise ValueError(
                f"{name} is lazy, and an audit would initialise it. Run the model once first."
            )


def _device_type(model: nn.Module, inputs: Any) -> str:
    devices = [tensor.device for tensor in find_tensors(inputs)]
    device = module_device(model, default=devices[0] if devices else torch.device("cpu"))
    if device.type == "meta":
        raise ValueError(
            f"{type(model).__name__} is on the meta device, which has no autocast. "
            'Pass simulate="cuda".'
        )
    return device.type


def _forward(
    model: nn.Module, inputs: Any, stand_in: Callable[[Tensor], Tensor], ledger: Ledger
) -> list[Any]:
    """The last nodes of the graph. The inputs are copies, so that only the graph holds them."""
    leaves = {id(tensor): stand_in(tensor) for tensor in find_tensors(inputs)}
    # Autocast keeps its casts of the weights, from before and until after.
    torch.clear_autocast_cache()
    try:
        with ledger.caller, ledger:
            copies = {key: leaf.clone() for key, leaf in leaves.items()}
            args, kwargs = map_tensors(lambda tensor: copies[id(tensor)], inputs)
            result = model(*args, **kwargs)
    finally:
        torch.clear_autocast_cache()
    # An output may be any object, such as a distribution.
    outputs = find_tensors([result, _attributes(result)])
    return [tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None]


def _attributes(result: Any) -> list[Any]:
    parts = result.values() if isinstance(result, Mapping) else result
    objects = parts if isinstance(result, (Mapping, tuple, list)) else [result]
    return [vars(part) for part in objects if hasattr(part, "__dict__")]


def _warn_of_leaks(ledger: Ledger) -> None:
    if leaked := ledger.survivors():
        warnings.warn(
            f"{leaked[0].place} kept a simulated tensor where the audit cannot take it back, such "
            "as in an lru_cache or a hook. Clear that before you run the model, or it will compute "
            "with tensors that have no data.",
            stacklevel=5,
        )


def _by_dtype(entries: Iterable[Entry]) -> Bytes:
    sizes: Counter[torch.dtype] = Counter()
    for entry in entries:
        sizes[entry.dtype] += entry.size
    return {dtype: size for dtype, size in sizes.most_common() if size}


def _by_module(entries: list[Entry]) -> dict[str, Bytes]:
    groups = defaultdict(list)
    for entry in entries:
        if entry.size:
            groups[entry.place.name].append(entry)
    return {name: _by_dtype(group) for name, group in groups.items()}


def _rank_upcasts(ledger: Ledger, activations: list[Entry]) -> list[Upcast]:
    sizes = Counter(dict.fromkeys(ledger.sites, 0))
    for entry in activations:
        if entry.cause is not None:
            sizes[entry.cause] += entry.size
    groups: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for (place, op), size in sizes.most_common():
        groups[op, type(place.module).__name__][place.name] = size
    upcasts = [Upcast(op, kind, modules) for (op, kind), modules in groups.items()]
    return sorted(upcasts, key=lambda upcast: -upcast.bytes)
