"""The first step of a load: a path becomes a mapping."""
