"""Save memory in diffusers' models, and fix their outputs and their use under DataParallel.

Nothing changes until you call `optimize` or `patch`. For `optimize`, read `_optimize`, which has
the rules for diffusers' layers, and then `_rms_norm`. For `patch` and `unpatch`, read `_patch` and
then `_outputs`, which has the methods that `BaseOutput` gets.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from modelkit._lazy import load_on_first_use as _load_on_first_use
from modelkit.adapters._extras import require as _require

if _TYPE_CHECKING:
    from modelkit.adapters.diffusers._optimize import optimize
    from modelkit.adapters.diffusers._patch import patch, unpatch

__all__ = ["optimize", "patch", "unpatch"]

_require("diffusers", "diffusers")
_load_on_first_use(__name__, {"optimize": "_optimize", "patch": "_patch", "unpatch": "_patch"})
