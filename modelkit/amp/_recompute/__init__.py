"""Rebuild a tensor in backward instead of keeping it. The function that does so is its recipe.

A layer tags its output's storage with a recipe. From then on, each op that is given that tensor
passes through `watch`, where saved-tensor hooks swap the tensor for its recipe. No other op runs
any of this code.

A change in place voids the tag, unless the op is a follower: an activation or dropout, which
extends the recipe. Wherever a rebuild is not certain to give the same values, the tensor is kept.

Read `recipes` first, for the types that layers use. `watch` intercepts the ops, `tags` checks that
a recipe is still valid, and `saving` has what autograd stores in place of a tensor. `support` warns
when this device or version of torch cannot recompute.
"""

from modelkit._stored import old_names
from modelkit.amp._recompute.recipes import Follower, Recipe, VersionChecked
from modelkit.amp._recompute.saving import held_by, may_hook
from modelkit.amp._recompute.watch import claim, recompute_inside, release, remember, unwatched

__all__ = [
    "Follower",
    "Recipe",
    "VersionChecked",
    "claim",
    "held_by",
    "may_hook",
    "recompute_inside",
    "release",
    "remember",
    "unwatched",
]

__getattr__ = old_names(__name__)
