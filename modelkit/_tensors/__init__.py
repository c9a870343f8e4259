"""The tensors in a user's containers. The names here are those that the rest of modelkit uses."""

from modelkit._tensors.arguments import find_tensors, map_arguments

__all__ = ["find_tensors", "map_arguments"]
