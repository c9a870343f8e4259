"""Decide which of a model's tensors `cast` keeps in float32, and which it leaves alone."""

import enum
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from modelkit._modules.classes import is_a, is_defined_in
from modelkit._modules.declared import declared_float32, is_declared
from modelkit._modules.patterns import Patterns, matches_of, no_match, read_patterns
from modelkit._modules.policies import KEPT
from modelkit._modules.quantised import quantised_layer
from modelkit._modules.walk import own_buffers, own_parameters, walk
from modelkit._torch.modules import buffer_slots, child_slots, is_unsaved_buffer
from modelkit.amp._cast.values import fits_exactly, is_plain_float, overflows, was_rounded
from modelkit.amp._steps.float32 import Float32
from modelkit.amp._steps.forward import steps_of

_FREQUENCIES = re.compile(
    r"freq|rotary|fourier|timescale|sinusoid|(?<![a-z])(rope|sin|cos|angles|phases)(?![a-z])"
)
# Other LoRA libraries do not declare their weights as PEFT does, but use these names for them.
_LORA_NAMES = ("_lora_a_", "_lora_b_", "_lora_down_", "_lora_up_")
# The attributes in which a layer of PEFT's lists the children that it casts its input for.
_PEFT_LISTS = ("adapter_layer_names", "other_param_names")
# The children that hold whole modules to train: a new head, copies of norms, and learned prompts.
_PEFT_MODULES = ("modules_to_save", "ln_tuning_layers", "prompt_encoder")
_LIBRARIES = ("transformers", "diffusers")


class KeepReason(enum.IntEnum):
    """Why a tensor is kept, in the order of how much help its module then needs to run."""

    HANDLED = 1
    """It needs no new step: its library casts around it, or an earlier `cast` added the steps.

    A SyncBatchNorm, or a scripted norm with running statistics, also gets this reason.
    """
    EXACT = 2
    """Rounding would change its values, or lose its updates."""
    LARGE = 3
    """It or its results may overflow float16. This is assumed of all that `float32=` names."""


class Member(NamedTuple):
    """A tensor, under one of its names."""

    name: str
    module: nn.Module
    key: str
    tensor: Tensor


class Keep:
    """Which of a model's tensors stay float32 in a cast to `dtype`. It changes nothing."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, float32: Patterns) -> None:
        self.modules = list(walk(model, remove_duplicate=False, unwrap=True))
        quantised = {module for _, module in self.modules if quantised_layer(module) is not None}
        everything = list(members(self.modules))
        self.scales = [m for m in everything if m.module in quantised and m.key != "bias"]
        """The quantised tensors and all that lies beside them. They are left as they are."""
        self.members = [
            m
            for m in everything
            if is_plain_float(m.tensor) and (m.module not in quantised or m.key == "bias")
        ]
        """The tensors that become either half or float32."""
        self.kept: dict[int, KeepReason] = {}
        """Those that stay float32, by their ids."""
        self.whole: dict[nn.Module, KeepReason] = {}
        """The modules that are to run in float32, with all that is below them."""
        self.rounded: list[str] = []
        """The names of the frequency tables that an earlier cast has rounded."""
        self._asked_for(model, float32)
        self._declared(dtype)
        self._adapters()
        for module, why in self.whole.items():
            self._keep_all(module, why)
        declared = set(self.kept)
        for member in self.members:
            self._by_kind(member, dtype)
        self._keep_views()
        self.needs_adapting = self._has_unexpected_float32(declared)
        """Whether float32 values may reach code that was written for a model of one dtype."""

    def _has_unexpected_float32(self, declared: set[int]) -> bool:
        if KeepReason.LARGE in (*self.whole.values(), *self.kept.values()):
            return True
        for scale in self.scales:
            is_known = is_defined_in(type(scale.module), *_LIBRARIES, "bitsandbytes")
            if scale.tensor.dtype == torch.float32 and not is_known:
                return True
        exact = [m for m in self.members if self.kept.get(id(m.tensor)) is KeepReason.EXACT]
        return not all(id(m.tensor) in declared or _is_expected(m) for m in exact)

    def _keep(self, tensor: Tensor, why: KeepReason) -> None:
        self.kept[id(tensor)] = max(why, self.kept.get(id(tensor), why))

    def _keep_all(self, module: nn.Module, why: KeepReason) -> None:
        for member in members(list(walk(module))):
            self._keep(member.tensor, why)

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
                self.whole[module] = KeepReason.LARGE
            for member in single:
                self._keep(member.tensor, KeepReason.LARGE)
        for _, module in self.modules:
            if any(isinstance(step, Float32) for step in steps_of(module)):
                self.whole[module] = KeepReason.LARGE
            # torch's own quantised layers take nothing but float32.
            elif is_a(module, "torch.ao.nn.quantized") and not is_a(module, "torch", "Quantize"):
                self.whole.setdefault(module, KeepReason.EXACT)

    def _declared(self, dtype: torch.dtype) -> None:
        for path, owner in self.modules:
            declared = declared_float32(path, owner, dtype)
            if not declared:
                continue
            # transformers' and diffusers' own models cast around the weights that they declare. A
            # user's class may not, so it gets our steps.
            is_handled = is_defined_in(type(owner), *_LIBRARIES)
            for name, module in self.modules:
                if is_declared(f"{name}.", declared):
                    self.whole.setdefault(
                        module, KeepReason.EXACT if is_handled else KeepReason.LARGE
                    )
            for name, _, _, tensor in self.members:
                if is_declared(name, declared):
                    self._keep(tensor, KeepReason.HANDLED if is_handled else KeepReason.LARGE)

    def _adapters(self) -> None:
        """Keep all of PEFT's weights, since one that is frozen now may be trained later."""
        for _, module in self.modules:
            if not is_a(module, "peft"):
                continue
            listed = [name for names in _PEFT_LISTS for name in getattr(module, names, ())]
            for key, child in module.named_children():
                if key in _PEFT_MODULES:
                    self.whole |= {
                        p: KeepReason.EXACT for p in child.children() if p not in self.whole
                    }
                elif key in listed:
                    self._keep_all(child, KeepReason.HANDLED)

    def _by_kind(self, member: Member, dtype: torch.dtype) -> None:
        name, module, key, tensor = member
        is_buffer = key in buffer_slots(module)
        # We cannot intercept the ops inside a SyncBatchNorm or a scripted norm, and their kernels
        # need weights and running statistics of one dtype. So the whole layer stays float32.
        is_closed = isinstance(module, (nn.SyncBatchNorm, torch.jit.ScriptModule))
        if is_closed and "running_var" in buffer_slots(module):
            self.kept[id(tensor)] = KeepReason.HANDLED
            return
        if self.kept.get(id(tensor)) is KeepReason.HANDLED or key in vars(module).get(KEPT, ()):
            # Its library casts around it, or an earlier call has given it the steps that it needs.
            self._keep(tensor, KeepReason.HANDLED)
        elif key == "pos_embed" and is_buffer and _casts_back(module):
            self._keep(tensor, KeepReason.HANDLED)
        elif _is_frequency_table(member):
            # Keep frequencies even if `dtype` holds them exactly: their products with the positions
            # would be rounded.
            self._keep(tensor, KeepReason.EXACT)
            if was_rounded(tensor):
                self.rounded.append(name)
        elif (
            # Even a buffer that `dtype` holds exactly is kept: the model may update it, as it does
            # a moving average that starts at zero.
            (is_buffer and tensor.dtype != dtype and not _is_exact_logits_bias(member, dtype))
            or (key.startswith("running_") and not tensor.requires_grad)
            or _is_lora(name)
            or is_defined_in(type(module), "peft")
        ):
            self._keep(tensor, KeepReason.EXACT)
        # A kept tensor that overflows `dtype` may give results that overflow too. The tensors of
        # BatchNorm and InstanceNorm are exempt, because their results are normalised.
        is_exact = self.kept.get(id(tensor)) is KeepReason.EXACT and not is_a(
            module, "torch", "_NormBase"
        )
        if is_exact and overflows(tensor, dtype):
            self._keep(tensor, KeepReason.LARGE)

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


def _is_frequency_table(member: Member) -> bool:
    words = member.key.lower()
    # In a module without children, such as RotaryEmbedding, the class's name counts too.
    if not child_slots(member.module):
        words += " " + re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", type(member.module).__name__).lower()
    return not member.tensor.requires_grad and _FREQUENCIES.search(words) is not None


def _is_exact_logits_bias(member: Member, dtype: torch.dtype) -> bool:
    """BART and its relatives never update this buffer. In float32 it would widen their logits."""
    is_known = is_a(member.module, "transformers") and member.key == "final_logits_bias"
    return is_known and fits_exactly(member.tensor, dtype)


def _is_lora(name: str) -> bool:
    """Whether a tensor's name has one of LoRA's as whole words."""
    words = f"_{name.lower().replace('.', '_')}_"
    return any(lora in words for lora in _LORA_NAMES)


def _is_expected(member: Member) -> bool:
    """Whether the model's own code is known to work with this tensor in float32."""
    if is_a(member.module, "torch", "_NormBase"):
        return True
    # A non-persistent buffer is not in the checkpoint, so `from_pretrained` leaves it in float32
    # even in a half model. The library's own code therefore expects that.
    is_from_library = is_defined_in(type(member.module), *_LIBRARIES)
    return is_from_library and is_unsaved_buffer(member.module, member.key)


def _casts_back(module: nn.Module) -> bool:
    """diffusers' patch embedding adds its table of positions, and narrows the sum itself."""
    return type(module).__name__ == "PatchEmbed" and is_defined_in(type(module), "diffusers")
