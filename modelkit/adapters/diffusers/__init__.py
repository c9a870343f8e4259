"""Fixes and mixed precision for diffusers. Nothing changes until you call one of these."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from modelkit._lazy import load_on_first_use as _load_on_first_use
from modelkit.adapters._extras import require as _require

if _TYPE_CHECKING:
    from modelkit.adapters.diffusers._optimize import optimize
    from modelkit.adapters.diffusers._patch import patch, unpatch

__all__ = ["optimize", "patch", "unpatch"]

_require("diffusers", "diffusers")
_load_on_first_use(__name__, {"optimize": "_optimize", "patch": "_patch", "unpatch": "_patch"})
