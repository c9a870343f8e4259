"""Try the ways to keep less that have a price: half weights, and the model's own checkpointing."""

import dataclasses
import glob
import warnings

import torch
from torch import Tensor, nn

from modelkit._modules.patterns import lineage
from modelkit._modules.walk import own_parameters, walk
from modelkit.amp._autocast import HALF
from modelkit.amp._cast import cast
from modelkit.amp._cast.keep import Keep
from modelkit.amp._debug.audit.advice import MOST_KEPT, noting_failure, saving
from modelkit.amp._debug.audit.exactness import Exactness
from modelkit.amp._debug.audit.measure import Bench, Measurement
from modelkit.amp._debug.audit.report import Alternative, keeps
from modelkit.amp._debug.calls import OptimizeCall, can_cast, patterns_for

# In transformers, diffusers and timm.
_SWITCHES = (
    "gradient_checkpointing_enable",
    "enable_gradient_checkpointing",
    "set_grad_checkpointing",
)


def try_cast(bench: Bench, before: Measurement, exactness: Exactness) -> Alternative | None:
    """The call of `cast` that makes half just the frozen weights of which autocast keeps copies."""
    model, dtype, narrows = bench.model, bench.device.dtype, before.ledger.narrows_weights
    weights = [
        (path, module, key, weight)
        for path, module in walk(model, unwrap=True)
        for key, weight in own_parameters(module)
        if weight is not None and weight.dtype == torch.float32
    ]
    has_copies = any(narrows.get(path) and not w.requires_grad for path, _, _, w in weights)
    if dtype not in HALF or bench.in_place or not has_copies or not can_cast(model):
        return None
    kept, modules, tensors = Keep(model, dtype, ()).kept, set(), []
    for path, module, key, weight in weights:
        if id(weight) not in kept and (weight.requires_grad or not narrows.get(path, True)):
            if list(module.children()) or (narrows.get(path) and key == "bias"):
                tensors.append(glob.escape(f"{path}.{key}".lstrip(".")))
            else:
                modules.add(module)
    names = *patterns_for(model, modules), *tensors
    code = f"modelkit.amp.cast(model, {dtype}{f', float32={names!r}' if names else ''})"
    with noting_failure(bench, code):
        after = _after_cast(bench, dtype, names)
        if exactness.allows(after) and 1 - saving(after, before) <= MOST_KEPT:
            text = (
                "With autocast's copies of weights counted, this call "
                f"{keeps(after.extra_bytes, before.extra_bytes)}. It rounds the frozen weights for "
                "good, so do not save them over your originals. Call it before you distribute the "
                "model."
            )
            return Alternative(code, after.activation_bytes, text)
    return None


def _after_cast(bench: Bench, dtype: torch.dtype, names: tuple[str, ...]) -> Measurement:
    if not bench.is_simulated:
        return bench.measure(lambda model: cast(model, dtype, float32=names))

    def on_meta(tensor: Tensor) -> Tensor:
        """`cast` reads the values of any other tensor, and a simulated one has none."""
        new = torch.empty_like(tensor, device="meta", requires_grad=tensor.requires_grad)
        return nn.Parameter(new, new.requires_grad) if isinstance(tensor, nn.Parameter) else new

    with bench.sandbox(on_meta, on_meta) as sandbox:
        model = cast(sandbox.model, dtype, float32=names)
        return dataclasses.replace(bench, model=model, inputs=sandbox.inputs).measure()


def checkpointing(
    given: nn.Module, bench: Bench, before: Measurement, call: OptimizeCall | None, is_advised: bool
) -> list[Alternative]:
    """The model's own switch, alone and with `call`. `given` is the model with all its wrappers."""
    switches = _switches(bench.model)
    paths = {module: path for path, module in walk(given)}
    owners = [paths[bench.model.get_submodule(path)] for path in switches]
    lines = [
        f"model{f'.get_submodule({owner!r})' if owner else ''}.{switch}()"
        for owner, switch in zip(owners, switches.values(), strict=True)
    ]

    def turn_on(model: nn.Module, call: OptimizeCall | None = None) -> None:
        for path, switch in switches.items():
            getattr(model.get_submodule(path), switch)()
        if call is not None:
            call.run(model)

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            alone = (bench.measure(turn_on) if switches else before).activation_bytes
    except Exception:
        # Each library raises for a model that inherits the switch and does not support it.
        return []
    if alone > MOST_KEPT * before.activation_bytes:
        return []
    said = f"The model's own checkpointing {keeps(alone, before.activation_bytes)}."
    found = [Alternative("; ".join(lines), alone, f"{said} It costs a second forward pass.")]
    if call is not None and is_advised:
        code = "; ".join([*lines, str(call)])
        with noting_failure(bench, code):
            both = bench.measure(lambda model: turn_on(model, call))
            if saving(both, before) > 0 and (kept := both.activation_bytes) < alone:
                said = f"With optimize too, it {keeps(kept, before.activation_bytes)}."
                found.append(Alternative(code, kept, said))
    return found


def _switches(model: nn.Module) -> dict[str, str]:
    """The path of each outermost module that has a switch -> the switch's name."""
    found: dict[str, str] = {}
    for path, module in walk(model):
        switch = next((name for name in _SWITCHES if hasattr(module, name)), None)
        if switch and found.keys().isdisjoint(lineage(path)):
            found[path] = switch
    return found
