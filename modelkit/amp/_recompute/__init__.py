"""Keep a recipe for backward in place of a tensor. The layers supply the recipes."""

from modelkit.amp._recompute.recipes import Recipe, Watched
from modelkit.amp._recompute.tags import held_by, may_hook, remember, scope

# Pickles name it.
scope.__module__ = __name__

__all__ = ["Recipe", "Watched", "held_by", "may_hook", "remember", "scope"]
