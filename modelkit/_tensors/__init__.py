"""The tensors in a user's containers: map, move, name, concatenate and split them."""

from modelkit._tensors.concatenation import concatenate
from modelkit._tensors.move import move_to
from modelkit._tensors.splitting import split
from modelkit._tensors.walk import find_tensors, map_tensors, named_tensors

__all__ = ["concatenate", "find_tensors", "map_tensors", "move_to", "named_tensors", "split"]
