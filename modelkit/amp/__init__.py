"""Save memory in mixed-precision training, and find where memory or precision is lost.

`optimize` changes how norms and upsampling run under autocast. `cast` converts a model's weights to
half precision, apart from those that need float32. `audit` reports what a forward pass keeps for
backward, and `find_nonfinite` traces a NaN or an infinity to the op that made it.

`optimize` and `cast` attach steps to modules. A step is a function that runs around a module's
`forward`. Read the source in this order:

1. `_optimize` has `optimize` and `restore`. `_rules` lists which module gets which step.
2. `_steps` attaches and runs steps, and `_layers` has the step for each kind of layer.
3. `_recompute` implements `recompute=True`. `_fused` and `_pairs` implement `fused=True`.
4. `_cast` has `cast`, and `_debug` has `audit` and `find_nonfinite`.

`_autocast` and `_ops` are shared helpers. `_internal` lists what the adapters may import.

Each public name is imported on first use, so a change in torch can break only the call that needs
it.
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
