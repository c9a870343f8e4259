"""Trace a NaN or an infinity in an output, a loss or a buffer back to the op that made it.

`watch` holds the places where one is an error. `checking` looks at each op, `blame` decides where
its non-finite results come from, and `trail` remembers that. `explain` and `fixes` write the error.
"""
