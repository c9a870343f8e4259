"""Name the modules that keep much because they write a formula out, one op at a time."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from modelkit._modules.classes import is_defined_in
from modelkit.amp._debug.audit.measure import Measurement
from modelkit.amp._debug.audit.report import size_of
from modelkit.amp._debug.audit.sandbox import Sandbox

_LEAST_SHARE = 0.1
"""Report a class only if its intermediate tensors exceed this share of all activation bytes."""
_ACTIVATIONS = nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish, nn.Hardsigmoid, nn.Softplus


def written_out(measured: Measurement, modules: Mapping[str, nn.Module]) -> Iterator[str]:
    """Yield a note for each class that keeps many intermediate tensors of a hand-written formula.

    The note names torch's equivalent layer, if one is seen to give the same values.
    """
    by_class, total = defaultdict(list), measured.activation_bytes
    for allocation in measured.activations:
        by_class[type(modules.get(allocation.place))].append(allocation)
    for cls, kept in by_class.items():
        steps = sum(allocation.size for allocation in kept if allocation.is_formula_step)
        if steps > _LEAST_SHARE * total and not is_defined_in(cls, "torch", "builtins"):
            first, *others = {_same_layer(modules[name]) for name in {a.place for a in kept}}
            layer = f" torch has it as one op, {first}." if first and not others else ""
            # Stock autocast keeps a float32 copy of a norm's input.
            then = " Put that in its place, and call optimize." * ("Norm" in layer)
            held = size_of(sum(allocation.size for allocation in kept))
            yield (
                f"{cls.__name__} holds {held} of {size_of(total)}: it writes a formula out, and "
                f"the steps keep their tensors.{layer}{then}"
            )


def _same_layer(module: nn.Module) -> str | None:
    """Code for the layer of torch's that gives the values of `module`, with the same weights."""
    shapes = [weight.shape for weight in module.parameters()]
    if list(module.children()) or any(len(shape) != 1 for shape in shapes):
        return None
    width = shapes[0].numel() if shapes else 64
    layers: dict[str, nn.Module] = {f"nn.{cls.__name__}()": cls() for cls in _ACTIVATIONS}
    layers["nn.GELU('tanh')"] = nn.GELU("tanh")
    for eps in {value for value in vars(module).values() if isinstance(value, float)}:
        for norm in nn.RMSNorm, nn.LayerNorm:
            layers[f"nn.{norm.__name__}({width}, eps={eps!r})"] = norm(width, eps)

    def stand_in(tensor: Tensor) -> Tensor:
        is_weight = isinstance(tensor, nn.Parameter)
        return torch.randn(tensor.shape, device="cpu") if is_weight else tensor.cpu().clone()

    # If the module needs other arguments or another shape, no layer is named.
    with (
        contextlib.suppress(Exception),
        Sandbox(module, (), stand_in, stand_in, in_place=False) as box,
    ):
        # Rows of tiny values show the epsilon, and unequal sizes show which dimension is reduced.
        scales = torch.logspace(-4, 1, 11, device="cpu")[:, None]
        x = torch.randn(3, 11, width, device="cpu") * scales
        weights = dict(box.model.named_parameters())
        values = box.model.forward(x.clone())
        for code, layer in layers.items():
            if dict(layer.named_parameters()).keys() == weights.keys():
                theirs = torch.func.functional_call(layer, {**weights}, x)
                if torch.allclose(values, theirs, rtol=1e-5, atol=1e-5):
                    return code
    return None
