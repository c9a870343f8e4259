"""One package for each framework. Importing one changes nothing in that framework."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from modelkit._lazy import load_on_first_use as _load_on_first_use

if _TYPE_CHECKING:
    from modelkit.adapters import diffusers as diffusers
    from modelkit.adapters import monai as monai

_load_on_first_use(__name__, {"diffusers": "diffusers", "monai": "monai"})
