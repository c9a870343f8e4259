"""`ModelOutput`, a dataclass that is also a dict, for what a model returns.

Read in this order:

- `base.py`: the public class and its methods.
- `storage.py`: keep keys and attributes in step.
- `definition.py`: the metaclass, which checks each subclass and makes it a dataclass.
- `construction.py`: generate `__init__`, and restore a pickled output. Its helpers are
  `annotations.py`, `post_init.py` and `data_parallel.py`.
- `pytree.py`, `collation.py` and `display.py`: support pytree, `default_collate` and `repr`.
"""
