"""Mixed precision, old checkpoints and structured outputs for MONAI."""

from modelkit._moved import keep_old_names as _keep_old_names
from modelkit.adapters._extras import require as _require

_require("monai", "monai", "einops")

from modelkit.adapters.monai._engines import decollate_outputs  # noqa: E402
from modelkit.adapters.monai._inference import OutputInferer, decollate  # noqa: E402
from modelkit.adapters.monai._layouts import load_state_dict  # noqa: E402
from modelkit.adapters.monai._optimize import optimize  # noqa: E402

__all__ = ["OutputInferer", "decollate", "decollate_outputs", "load_state_dict", "optimize"]

_keep_old_names(__name__)
