"""Trace a NaN or an infinity in an output, a loss or a buffer back to the op that made it.

`watch` raises the error. `checking` looks at each op's results, `blame` decides where non-finite
ones come from, and `trail` remembers that. `replay` runs ops again in other dtypes, and `advice`
turns what helped into code.
"""
