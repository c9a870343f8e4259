"""The call itself: check the arguments, measure, try the advice and sum it all up."""

import contextlib
import gc
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from modelkit._modules.iterators import named_buffers, named_parameters
from modelkit._modules.placement import module_device
from modelkit._modules.walk import walk
from modelkit._modules.wrappers import check_module, without_execution_wrappers
from modelkit._tensors import find_tensors
from modelkit.amp._autocast import HALF
from modelkit.amp._debug.audit.advice import best_call
from modelkit.amp._debug.audit.alternatives import checkpointing, try_cast
from modelkit.amp._debug.audit.caches import leaving_no_fakes
from modelkit.amp._debug.audit.exactness import Exactness
from modelkit.amp._debug.audit.formulas import written_out
from modelkit.amp._debug.audit.ledger import Allocation
from modelkit.amp._debug.audit.measure import Bench, Measurement
from modelkit.amp._debug.audit.real import RealDevice
from modelkit.amp._debug.audit.report import AuditReport, Bytes, Upcast
from modelkit.amp._debug.audit.sandbox import manages_shards
from modelkit.amp._debug.audit.simulation import SimulatedGpu, check_possible


def audit(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dtype: torch.dtype = torch.float16,
    simulate: Literal["cuda"] | None = None,
) -> AuditReport:
    """Run `model(*args, **kwargs)` under autocast, and report what it keeps for backward.

    It then tries the calls that could keep less, and advises the best one that leaves the outputs
    within 1.5 times stock autocast's error. Each pass runs on a copy of the model and the inputs,
    in which a weight takes no memory until it is written to. The random state is put back.

    Globals, trainers, optimisers, loaders and objects that `copy` cannot copy are shared with the
    model. Scripted modules, and weights in shared, pinned or mapped memory, are copied in full.
    A sharded model, or one that calls itself through a global, runs in place with copied state, so
    no other thread may use it meanwhile. Compiled code runs eagerly during a pass, in all threads.

    A simulation assumes a GPU with fused attention, though `torch.cuda.is_available()` still
    answers for this machine. Afterwards it takes its tensors back out of caches and globals.

    Before torch 2.10, autograd does not show what a node has saved. The audit may then advise
    `optimize` for a model that changes a norm's input in place, and backward raises after that.

    Args:
        model: With any wrappers. Of DataParallel and DDP, one replica is audited.
        args: A tuple of positional arguments, or one tensor.
        kwargs: Keyword arguments.
        dtype: `torch.float16` or `torch.bfloat16` for autocast to that dtype, or `torch.float32`
            for none. The last also suits a model from `cast`.
        simulate: `"cuda"` answers for a GPU, without needing one or computing anything. The model
            may then be on the meta device.

    Returns:
        The report, which prints as a few tables.

    Raises:
        TypeError: `model` is no module, `args` no tuple or `kwargs` no mapping.
        ValueError: `dtype` or `simulate` is none of the above, or the model is lazy. Or it is on
            the meta device without `simulate`, or sharded, offloaded or scripted with it.
        RuntimeError: This torch cannot simulate, or the model does something that cannot be
            simulated, such as reading a tensor's values, or storing a simulated tensor where the
            audit cannot take it back. The model's own errors pass through.

    Examples:
        >>> model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2))
        >>> audit(model, torch.ones(4, 8), dtype=torch.float32).saved_bytes
        {torch.float32: 544}
        >>> report = audit(model, torch.ones(4, 8), dtype=torch.bfloat16)
        >>> report.advice, report.advised_bytes < sum(report.saved_bytes.values())
        ('modelkit.amp.optimize(model, recompute=True)', True)
    """
    args = (args,) if isinstance(args, Tensor) else args
    _check_arguments(model, args, kwargs, dtype, simulate)
    # DDP would wait for the other ranks, and DataParallel would run in threads that are not seen.
    given, model = model, without_execution_wrappers(model)
    inputs = tuple(args), dict(kwargs or {})
    if simulate:
        check_possible(model)
    device = SimulatedGpu(dtype) if simulate else RealDevice(_device_type(model, inputs), dtype)
    bench = Bench(model, inputs, device, in_place=any(manages_shards(m) for _, m in walk(model)))
    call, advised_bytes, cast = None, None, None
    with leaving_no_fakes(bench), _collecting_only_new_objects():
        measured = _first_pass(bench)
        # Neither optimize nor cast has anything to save where autocast is off.
        if measured.activations and measured.ledger.calls.saw_autocast:
            exactness = Exactness(bench, measured)
            call, advised_bytes = best_call(bench, measured, exactness)
            cast = try_cast(bench, measured, exactness)
        switched = checkpointing(given, bench, measured, call, advised_bytes is not None)
    advice = None if advised_bytes is None else str(call)
    # A model that is distributed already cannot be cast as it is.
    if advice is None and cast and given is model:
        advice, advised_bytes = cast.code, cast.saved_bytes
    modules = dict(walk(model, unwrap=True))
    types = defaultdict(str, {name: type(module).__name__ for name, module in modules.items()})
    by_module = _by_module(measured.activations)
    return AuditReport(
        model=types[""],
        dtype=dtype,
        device=device.type,
        simulated=bench.is_simulated,
        saved_bytes=_by_dtype(measured.activations),
        weight_bytes=_by_dtype(measured.weights),
        saved_bytes_by_module=by_module,
        weight_bytes_by_module=_by_module(measured.weights),
        upcasts=_rank_upcasts(measured, types),
        advice=advice,
        advised_bytes=advised_bytes,
        module_types={name: types[name] for name in by_module},
        alternatives=(*filter(None, [cast]), *switched),
        notes=(*bench.notes, *written_out(measured, modules)),
    )


def _first_pass(bench: Bench) -> Measurement:
    try:
        return bench.measure()
    except LookupError:
        # The copied model called the original, or looked itself up in a table that is keyed by the
        # original. Try again with the original modules, in place.
        if bench.in_place:
            raise
    bench.in_place = True
    return bench.measure()


@contextlib.contextmanager
def _collecting_only_new_objects() -> Iterator[None]:
    """Freeze the objects that exist now, so that the garbage collector skips them.

    Each pass collects garbage and searches for live tensors, and only new objects matter for that.
    """
    with contextlib.ExitStack() as undo:
        if not gc.get_freeze_count():
            gc.freeze()
            undo.callback(gc.unfreeze)
        yield


def _check_arguments(model: Any, args: Any, kwargs: Any, dtype: Any, simulate: Any) -> None:
    check_module(model)
    if not isinstance(args, (tuple, list)) or not isinstance(kwargs, (Mapping, type(None))):
        raise TypeError(
            f"args must be a tuple and kwargs a mapping, but got {type(args).__name__} and "
            f"{type(kwargs).__name__}. Call audit(model, (x, t)), or audit(model, kwargs=batch)."
        )
    if dtype not in (*HALF, torch.float32):
        raise ValueError(
            "dtype must be torch.float16, torch.bfloat16 or, for no autocast, torch.float32, "
            f"but got {dtype!r}."
        )
    if simulate not in (None, "cuda"):
        raise ValueError(f'simulate must be "cuda" or None, but got {simulate!r}.')
    for name, weight in *named_parameters(model, unwrap=True), *named_buffers(model, unwrap=True):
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


def _by_dtype(allocations: Iterable[Allocation]) -> Bytes:
    sizes: Counter[torch.dtype] = Counter()
    for allocation in allocations:
        sizes[allocation.dtype] += allocation.size
    return dict(sizes.most_common())


def _by_module(allocations: list[Allocation]) -> dict[str, Bytes]:
    groups = defaultdict(list)
    for allocation in allocations:
        groups[allocation.place].append(allocation)
    return {name: _by_dtype(group) for name, group in groups.items()}


def _rank_upcasts(measured: Measurement, types: Mapping[str, str]) -> list[Upcast]:
    sizes = Counter(dict.fromkeys(measured.ledger.upcasts, 0))
    for allocation in measured.activations:
        if allocation.upcast is not None:
            sizes[allocation.upcast] += allocation.size
    groups: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for (place, op), size in sizes.most_common():
        groups[op, types[place]][place] = size
    upcasts = [Upcast(op, kind, modules) for (op, kind), modules in groups.items()]
    return sorted(upcasts, key=lambda upcast: -upcast.bytes)
