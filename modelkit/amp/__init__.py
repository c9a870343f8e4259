"""Mixed precision that saves memory, and the tools to see where it does not."""

from modelkit._moved import keep_old_names as _keep_old_names
from modelkit.amp._cast import cast
from modelkit.amp._debug.audit.report import AuditReport, Upcast
from modelkit.amp._debug.audit.run import audit
from modelkit.amp._debug.nonfinite.watch import find_nonfinite
from modelkit.amp._optimize import optimize, restore

__all__ = ["AuditReport", "Upcast", "audit", "cast", "find_nonfinite", "optimize", "restore"]

_keep_old_names(__name__)
