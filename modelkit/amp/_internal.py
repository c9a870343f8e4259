"""All that an adapter may use of `amp`. It is no public interface."""

from modelkit._torch.autograd import is_forward_mode
from modelkit.amp._autocast import HALF, autocast_dtype, without_autocast
from modelkit.amp._layers._group_norm import functional_group_norm
from modelkit.amp._layers._layer_norm import rms_norm_in
from modelkit.amp._layers._upsample import with_half_upsampling
from modelkit.amp._optimize import M, apply, check_flag
from modelkit.amp._pairs import KnownBlocks, Pairs
from modelkit.amp._rules import HALF_OUTPUT, Rule, add_rules, rule_for
from modelkit.amp._steps.attached import Call, Step
from modelkit.amp._steps.float32 import half_dtype_of
from modelkit.amp._steps.functional import reroute
from modelkit.amp._steps.patches import is_unpatched, knows_forward

__all__ = [
    "HALF",
    "HALF_OUTPUT",
    "Call",
    "KnownBlocks",
    "M",
    "Pairs",
    "Rule",
    "Step",
    "add_rules",
    "apply",
    "autocast_dtype",
    "check_flag",
    "functional_group_norm",
    "half_dtype_of",
    "is_forward_mode",
    "is_unpatched",
    "knows_forward",
    "reroute",
    "rms_norm_in",
    "rule_for",
    "with_half_upsampling",
    "without_autocast",
]
