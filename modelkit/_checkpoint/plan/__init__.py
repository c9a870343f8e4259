"""Step 3 of a load: decide which value goes where, and refuse what does not fit.

Nothing here changes the model. Read in this order:

- `target.py`: collect facts about the model, with `ties.py` (weights that share memory) and
  `loaders.py` (modules with loading code of their own).
- `plan.py`: match one state dict to the model. `values.py` checks each value's shape and dtype.
- `choose.py`: pick the state dict that fits, if the checkpoint has several. `load.py` calls this.
- `explain.py`: write the error for a source that does not fit. `hints.py` suggests `rename` rules.
"""
