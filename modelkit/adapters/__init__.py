"""Extend modelkit to other frameworks, with one package for each: `diffusers` and `monai`.

Importing an adapter changes nothing in its framework. The two are independent, and each lists its
own reading order. `_extras` says what to install when a framework is missing.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from modelkit._lazy import load_on_first_use as _load_on_first_use

if _TYPE_CHECKING:
    from modelkit.adapters import diffusers as diffusers
    from modelkit.adapters import monai as monai

_load_on_first_use(__name__, {"diffusers": "diffusers", "monai": "monai"})
