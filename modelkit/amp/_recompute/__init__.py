"""Keep a recipe for backward in place of a tensor. The layers supply the recipes.

A layer tags its output's storage with a recipe, and from then on the ops that are given that
tensor pass through `watch`. No other op runs any of this code. Around those ops, saved-tensor hooks
swap the tensor for its recipe. A tag holds for one version of the storage, so a change in place
voids it, unless the op is a follower, which extends the recipe. Wherever a rebuild is not certain
to give the same values, the tensor is kept.
"""

from modelkit._stored import old_names
from modelkit.amp._recompute.recipes import Follower, Recipe, Watched
from modelkit.amp._recompute.saving import held_by, may_hook
from modelkit.amp._recompute.watch import claim, recompute_inside, release, remember, unwatched

__all__ = [
    "Follower",
    "Recipe",
    "Watched",
    "claim",
    "held_by",
    "may_hook",
    "recompute_inside",
    "release",
    "remember",
    "unwatched",
]

__getattr__ = old_names(__name__)
