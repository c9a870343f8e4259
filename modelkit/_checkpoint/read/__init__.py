"""Step 1 of a load: turn a file, an index of shards or a folder into one mapping.

Start with `source.py`, which runs the others. Then read:

- `folders.py` and `shards.py`: find the files to read.
- `files.py`: detect one file's format, and read it with `safetensors_format.py` or
  `torch_format.py`.
- `stand_ins.py`: unpickle safely, with placeholders for the objects that torch does not allow.
- `handle.py`: read a file's bytes, and notice if the file changes during the load.
"""
