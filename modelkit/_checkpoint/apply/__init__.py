"""Step 4 of a load: copy the values into the model, all of them or none.

Start with `write.py`, which runs the others. Then read:

- `plain.py`: copy the weights that need no loading code.
- `backup.py`, `torch_loader.py`, `observer.py` and `compare.py`: for a model with loading code of
  its own, take a snapshot, call `load_state_dict`, record what it reads and writes, and check that
  each key was loaded.
- `meta.py` and `unsaved_buffers.py`: fill a model that was built on the meta device.
- `sharded.py`: load DTensors, and make all ranks succeed or fail together.
- `interrupts.py`: delay Ctrl-C while the model is half loaded.
"""
