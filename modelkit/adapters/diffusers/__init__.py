"""Fixes and mixed precision for diffusers. Nothing changes until you call one of these."""

from modelkit._moved import keep_old_names as _keep_old_names
from modelkit.adapters._extras import require as _require

_require("diffusers", "diffusers")

from modelkit.adapters.diffusers._optimize import optimize  # noqa: E402
from modelkit.adapters.diffusers._patch import patch, unpatch  # noqa: E402

__all__ = ["optimize", "patch", "unpatch"]

_keep_old_names(__name__)
