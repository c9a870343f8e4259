"""One package for each framework. Importing one changes nothing in that framework."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from modelkit._lazy import subpackages as _subpackages

if _TYPE_CHECKING:
    from modelkit.adapters import diffusers as diffusers
    from modelkit.adapters import monai as monai
else:
    __getattr__ = _subpackages(__name__, "diffusers", "monai")
