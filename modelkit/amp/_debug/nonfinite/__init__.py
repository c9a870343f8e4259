"""Trace a NaN or an infinity in an output, a loss or a buffer back to the op that made it.

A non-finite value is a "mask" if it seems to be deliberate, as -inf in attention is. Otherwise it
is a "fault". Read the files in this order:

1. `watch` has `find_nonfinite`, and raises the error. `buffers` restores corrupted buffers.
2. `checking` looks at each op's results, and `trail` records the origin of each non-finite one.
3. `blame` works out that origin. `names` finds the name of an input, a weight or a buffer.
4. `replay` runs ops again in other dtypes, and `advice` writes the message with the fix.
"""
