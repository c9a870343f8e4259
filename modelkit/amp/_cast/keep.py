"""Decide which of a model's tensors `cast` keeps in float32, and which it leaves alone."""

import enum
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from modelkit._modules.classes import is_a, is_defined_in
from modelkit._modules.declared import declared_float32, is_declared, is_lora
from modelkit._modules.patterns import Patterns, lineage, matches_of, no_match, read_patterns
from modelkit._modules.policies import KEPT
from modelkit._modules.quantised import can_compute, quantised_layer
from modelkit._modules.walk import own_buffers, own_parameters, walk
from modelkit._torch.modules import buffer_slots, child_slots, is_unsaved_buffer
from modelkit.amp._autocast import HALF
from modelkit.amp._steps.float32 import Float32
from modelkit.amp._steps.forward import steps_of

_FREQUENCIES = re.compile(
    r"freq|rotary|fourier|timescale|sinusoid|(?<![a-z])(rope|sin|cos|angles|phases)(?![a-z])"
)


class Why(enum.IntEnum):
    """Why a tensor is kept, in the order of how much help its module then needs to run."""

    HANDLED = 1
    """Its library expects it in float32, and casts around it."""
    EXACT = 2
    """It needs its digits."""
    LARGE = 3
    """The user asked, perhaps because it or its results need the range."""


class Member(NamedTuple):
    """A tensor, under one of its names."""

    name: str
    module: nn.Module
    key: str
    tensor: Tensor


class Keep:
    def __init__(self, model: nn.Module, dtype: torch.dtype, float32: Patterns) -> None:
        self.modules = list(walk(model, remove_duplicate=False, unwrap=True))
        self.members = [m for m in members(self.modules) if _is_castable(m)]
        self.kept: dict[int, Why] = {}
        """By the tensor's id."""
        self.whole: dict[nn.Module, Why] = {}
        """The modules that are to run in float32, with all that is below them."""
        self.rounded: list[str] = []
        """The tables that have lost their digits already."""
        self._adapters = {
            f"{path}.{child}".lstrip(".")
            for path, module in self.modules
            if is_a(module, "peft", "BaseTunerLayer")
            for child in module.adapter_layer_names  # type: ignore[union-attr]
        }
        self._asked_for(model, float32)
        self._declared(dtype)
        self._keep_what_is_in_whole()
        for member in self.members:
            self._by_kind(member, dtype)
        self._keep_views()

    def _keep(self, tensor: Tensor, why: Why) -> None:
        self.kept[id(tensor)] = max(why, self.kept.get(id(tensor), why))

    def _asked_for(self, model: nn.Module, float32: Patterns) -> None:
        modules = [*self.modules, *walk(model, remove_duplicate=False)]
        tensors = list(members(modules))
        patterns = read_patterns("float32", float32, '("decoder.mid_block", "*.pos_embed")')
        by_module = matches_of(patterns, modules)
        by_tensor = matches_of(patterns, ((member.name, member) for member in tensors))
        for pattern in patterns:
            found = [module for _, module in by_module[pattern]]
            single = [member for _, member in by_tensor[pattern]]
            if not (found or single):
                names = [*dict(modules), *(member.name for member in tensors)]
                subject = f"module, parameter or buffer of {type(model).__name__}"
                raise no_match("float32", pattern, names, subject, "modelkit.state_dict(model)")
            for module in found:
                if isinstance(module, torch.jit.ScriptModule):
                    raise ValueError(
                        f"float32={pattern!r} matches a scripted module, which cannot be made to "
                        "run in float32. Name the Python module that calls it."
                    )
                self.whole[module] = Why.LARGE
            for member in single:
                self._keep(member.tensor, Why.LARGE)
        for _, module in self.modules:
            if any(isinstance(step, Float32) for step in steps_of(module)):
                self.whole[module] = Why.LARGE
            # PEFT trains these copies beside the adapter, as it does a classifier's new head.
            elif is_a(module, "peft", "ModulesToSaveWrapper"):
                for copy in module.get_submodule("modules_to_save").children():
                    if any(parameter.requires_grad for parameter in copy.parameters()):
                        self.whole.setdefault(copy, Why.EXACT)
            # torch's own quantised layers take nothing but float32.
            elif is_a(module, "torch.ao.nn.quantized") and not is_a(module, "torch", "Quantize"):
                self.whole.setdefault(module, Why.EXACT)

    def _declared(self, dtype: torch.dtype) -> None:
        for path, owner in self.modules:
            declared = declared_float32(path, owner, dtype)
            if not declared:
                continue
            # transformers' and diffusers' own models cast around the weights that they declare. A
            # user's class may not, so it gets our steps.
            is_handled = is_defined_in(type(owner), "transformers", "diffusers")
            for name, module in self.modules:
                if is_declared(f"{name}.", declared):
                    self.whole.setdefault(module, Why.EXACT if is_handled else Why.LARGE)
            for name, _, _, tensor in self.members:
                if is_declared(name, declared):
                    self._keep(tensor, Why.HANDLED if is_handled else Why.LARGE)

    def _keep_what_is_in_whole(self) -> None:
        for module, why in self.whole.items():
            for member in members(list(walk(module))):
                self._keep(member.tensor, why)

    def _by_kind(self, member: Member, dtype: torch.dtype) -> None:
        name, module, key, tensor = member
        if key in vars(module).get(KEPT, ()):
            # An earlier call kept it, and gave it the steps that it needs.
            self._keep(tensor, Why.HANDLED)
        elif tensor.requires_grad:
            if not self._adapters.isdisjoint(lineage(name)):
                self._keep(tensor, Why.HANDLED)
            elif is_lora(name):
                self._keep(tensor, Why.EXACT)
        elif key.startswith("running_"):
            self._keep(tensor, Why.EXACT)
        elif _is_frequency_table(member):
            self._keep(tensor, Why.EXACT)
            if _was_rounded(tensor):
                self.rounded.append(name)
        elif is_unsaved_buffer(module, key) and not _fits_exactly(tensor, dtype):
            self._keep(tensor, Why.EXACT)
        # Under another name it would be refused, and then be kept for its range. What a norm of
        # torch's makes of its statistics is in range, however large they are.
        is_exact = self.kept.get(id(tensor)) is Why.EXACT and not is_a(module, "torch", "_NormBase")
        if is_exact and overflows(tensor, dtype):
            self._keep(tensor, Why.LARGE)
        # We cannot adapt the ops inside these, and their kernels need the weights in the
        # statistics' dtype. So the whole layer stays float32.
        is_closed = isinstance(module, (nn.SyncBatchNorm, torch.jit.ScriptModule))
        if is_closed and "running_var" in buffer_slots(module):
            self.kept[id(tensor)] = Why.HANDLED

    def _keep_views(self) -> None:
        """A weight that is a view of a kept one, such as its transpose, can only be kept too."""
        for views in self.by_storage():
            reasons = [self.kept[id(view)] for view in views if id(view) in self.kept]
            for view in views if reasons and are_tied(views) else ():
                self._keep(view, max(reasons))

    def by_storage(self) -> list[list[Tensor]]:
        """The tensors, each once, grouped by the memory that they lie in."""
        groups: dict[object, dict[int, Tensor]] = defaultdict(dict)
        for member in self.members:
            tensor = member.tensor
            has_storage = tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
            groups[tensor.untyped_storage() if has_storage else id(tensor)][id(tensor)] = tensor
        return [list(group.values()) for group in groups.values()]


def are_tied(views: list[Tensor]) -> bool:
    """Whether tensors of one storage overlap, and are not just packed side by side."""
    is_alike = len(views) > 1 and len({view.dtype for view in views}) == 1
    return is_alike and sum(view.nbytes for view in views) > views[0].untyped_storage().nbytes()


def members(modules: list[tuple[str, nn.Module]]) -> Iterator[Member]:
    for path, module in modules:
        for key, tensor in (*own_parameters(module), *own_buffers(module)):
            if tensor is not None:
                yield Member(f"{path}.{key}" if path else key, module, key, tensor)


def overflows(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether a finite value in `tensor` would be infinite in `dtype`."""
    if tensor.is_meta or nn.parameter.is_lazy(tensor) or tensor.dtype == dtype:
        return False
    values = tensor.detach()
    if values.layout != torch.strided:
        values = values.coalesce().values() if values.is_sparse else values.values()
    limit = torch.finfo(dtype).max
    if values.numel() == 0 or all(abs(bound.item()) <= limit for bound in values.aminmax()):
        return False
    return bool((values.to(dtype).isinf() & ~values.isinf()).any())


def peak(tensor: Tensor) -> float:
    """The largest magnitude in a tensor. One that has no values yet counts as a new gain does."""
    if tensor.is_meta or nn.parameter.is_lazy(tensor) or tensor.numel() == 0:
        return 1.0
    if tensor.layout != torch.strided or not _is_plain_float(tensor):
        return math.inf
    return max(abs(bound.item()) for bound in tensor.detach().aminmax())


def _is_plain_float(tensor: Tensor) -> bool:
    # torchao's weights only pose as floats.
    is_float = tensor.is_floating_point() and can_compute(tensor.dtype)
    return is_float and not hasattr(tensor, "__tensor_flatten__")


def _is_castable(member: Member) -> bool:
    if not _is_plain_float(member.tensor):
        return False
    # A quantised layer's other tensors are its scales.
    return member.key == "bias" or quantised_layer(member.module) is None


def _is_frequency_table(member: Member) -> bool:
    words = member.key.lower()
    # In a module without children, such as RotaryEmbedding, the class's name counts too.
    if not child_slots(member.module):
        words += " " + re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", type(member.module).__name__).lower()
    return _FREQUENCIES.search(words) is not None


def _fits_exactly(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether there are no digits to keep, as in a mask."""
    if tensor.dtype in HALF:
        return True
    return not tensor.is_meta and tensor.layout == torch.strided and _survives(tensor, dtype)


def _survives(tensor: Tensor, dtype: torch.dtype) -> bool:
    return bool((tensor.to(dtype) == tensor).all())


def _was_rounded(table: Tensor) -> bool:
    """Whether it is in half precision, or has been and was widened again."""
    if table.is_meta or table.layout != torch.strided:
        return table.dtype in HALF
    # Whole numbers and simple fractions have no digits to lose.
    mantissas = torch.frexp(table.float())[0] * 2**5
    is_simple = ((mantissas == mantissas.round()) | (table == table.round())).all()
    return not is_simple and any(_survives(table, half) for half in HALF)
