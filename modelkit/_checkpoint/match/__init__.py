"""Step 2 of a load: rename the source's keys to the model's.

Start with `renamed.py`, which renames one state dict with the help of the others. Then read:

- `entries.py`: find the state dicts in a training checkpoint, and apply `select`.
- `rename.py`: parse and apply the `rename` rules.
- `names.py`: drop the parts of keys that wrappers added, such as `module.`.
- `model.py`: hold the model's keys, the `ignore` patterns and the list of converters.
- `layouts/`: the converters, for keys that other libraries save under other names.
- `metadata.py`: move the modules' version numbers to their new paths.
"""
