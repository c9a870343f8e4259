"""Mixed precision that saves memory, and the tools to see where it does not.

Each name is imported on first use, so a change in torch can break only the call that needs it.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from modelkit._lazy import load_on_first_use as _load_on_first_use
from modelkit._stored import add_removed_modules as _add_removed_modules

if _TYPE_CHECKING:
    from modelkit.amp._cast import cast
    from modelkit.amp._debug.audit.report import AuditReport, Upcast
    from modelkit.amp._debug.audit.run import audit
    from modelkit.amp._debug.nonfinite.watch import find_nonfinite
    from modelkit.amp._optimize import optimize, restore

__all__ = ["AuditReport", "Upcast", "audit", "cast", "find_nonfinite", "optimize", "restore"]

_load_on_first_use(
    __name__,
    {
        "AuditReport": "_debug.audit.report",
        "Upcast": "_debug.audit.report",
        "audit": "_debug.audit.run",
        "cast": "_cast",
        "find_nonfinite": "_debug.nonfinite.watch",
        "optimize": "_optimize",
        "restore": "_optimize",
    },
)
_add_removed_modules()
