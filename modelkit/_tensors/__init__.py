"""Map, move, join and split the tensors in nested containers.

To map and move, read `walk.py` (the one recursive walk), `kinds/` (how each type of container is
taken apart and rebuilt), `map.py` and `move.py`. `own_to.py` moves objects that have their own
`.to`.

To join and split batches, read in this order:

- `concatenation.py`, `cutting.py` and `gathering.py`: the public functions.
- `fields.py`: a *field* is one place in a batch. Its *role* says how it holds samples.
- `reading.py`: find the *reading*, a role for each field such that all agree on the batch size.
- `roles.py`, `lists.py` and `alignment.py`: give one field its role, and check that it has the same
  structure in all batches.
- `options.py` and `scopes.py`: look up `per_sample=`, `dims=` and `pad=` for a field.
- `arrays.py` and `padding.py`: join and pad one field's tensors.
- `exchange.py` and `repeats.py`: for `gather`, send batches between ranks and drop repeated
  samples.

`advice.py` writes the errors, and `equality.py` compares values. The two names exported here come
from `arguments.py`, and reach the tensors in a module's arguments and results.
"""

from modelkit._tensors.arguments import find_tensors, map_arguments

__all__ = ["find_tensors", "map_arguments"]
