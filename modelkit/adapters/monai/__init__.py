"""Save memory in MONAI's networks, load their old checkpoints, and keep a `ModelOutput` whole.

The three parts are independent. Read the files of each in this order:

- `optimize`: `_optimize` has the rules for MONAI's blocks. `_attention`, `_swin`, `_maisi` and
  `_embeddings` have the code that runs around their `forward`. `_blocks` lists the norms that
  `fused=True` can join with an activation.
- `load_state_dict`: `_layouts`.
- Outputs: `_inference` has `OutputInferer`, `_decollation` has `decollate`, `_sample` has the dict
  for one sample, and `_engines` has `decollate_outputs`, which uses all three.
"""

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
