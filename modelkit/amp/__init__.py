"""Mixed precision that saves memory."""

from modelkit.amp._optimize import optimize, restore

__all__ = ["optimize", "restore"]
