"""Save a model's weights, and load them completely or not at all.

A *bare* key is a state dict key without the parts that wrappers add, such as DDP's `module.`. The
*source* is the checkpoint that is being loaded.

Start with `save.py` (`state_dict`) and `load.py` (`load_state_dict`). A load has four steps, each
with a folder. Read them in this order:

- `read/`: turn a path into a mapping.
- `match/`: rename the source's keys to the model's.
- `plan/`: decide which value goes where, and refuse a source that does not fit.
- `apply/`: copy the values into the model, and roll back on failure.

The other files are helpers: `bare.py` translates keys, `memory.py` finds and compares the memory of
tensors, `refusals.py` rejects models whose weights are kept elsewhere, `replica.py` makes a shallow
copy of a model, and `report.py` has the report and error types. Adapters import from `internal.py`.
"""
