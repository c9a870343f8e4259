"""Mixed precision, old checkpoints and structured outputs for MONAI."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from modelkit._lazy import load_on_first_use as _load_on_first_use
from modelkit.adapters._extras import require as _require

if _TYPE_CHECKING:
    from modelkit.adapters.monai._decollation import decollate
    from modelkit.adapters.monai._engines import decollate_outputs
    from modelkit.adapters.monai._inference import OutputInferer
    from modelkit.adapters.monai._layouts import load_state_dict
    from modelkit.adapters.monai._optimize import optimize

__all__ = ["OutputInferer", "decollate", "decollate_outputs", "load_state_dict", "optimize"]

_require("monai", "monai", "einops")
_load_on_first_use(
    __name__,
    {
        "OutputInferer": "_inference",
        "decollate": "_decollation",
        "decollate_outputs": "_engines",
        "load_state_dict": "_layouts",
        "optimize": "_optimize",
    },
)
