"""Diagnose mixed precision: `audit/` measures memory, and `nonfinite/` traces NaN and infinity.

The two folders are independent, and each lists its own reading order. They share three files:
`tracking` knows which module is running, `values` reads a tensor's memory and non-finite values,
and `calls` writes the `optimize` call that a report or an error recommends.
"""
