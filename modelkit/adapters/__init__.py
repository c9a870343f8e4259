"""One package for each framework. Importing one changes nothing in that framework."""

from functools import partial as _partial
from typing import TYPE_CHECKING as _TYPE_CHECKING

from modelkit._lazy import load as _load

if _TYPE_CHECKING:
    from modelkit.adapters import diffusers as diffusers
    from modelkit.adapters import monai as monai
else:
    __getattr__ = _partial(_load, __name__, {"diffusers": "diffusers", "monai": "monai"})
