"""Inspect a module: unwrap it, list what it holds, and find the dtype and device of its inputs.

Read in this order:

- `wrappers.py`: `unwrap`, and the table of wrappers such as DDP.
- `walk.py`: the walk over a module tree that the others use.
- `iterators.py`: `named_modules`, `named_parameters`, `named_buffers` and `tied_parameters`.
- `placement.py`: `module_dtype` and `module_device`. Their special cases are in `policies.py`
  (casting and offloading hooks), `fsdp.py`, `quantised.py`, `graphs.py` (scripted and exported
  modules), `layers.py` (norms and adapters) and `declared.py` (weights that stay float32).

Two helpers serve the whole package: `patterns.py` matches the names and globs in options, and
`classes.py` recognises another package's classes without importing it.
"""
