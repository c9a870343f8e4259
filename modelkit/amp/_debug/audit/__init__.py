"""See what a forward pass keeps for backward, and where half precision becomes float32.

`run` is the call. `measure` runs one pass, on a copy from `sandbox`, and on a device from `real` or
`simulation`. Meanwhile `ledger` records each allocation. `advice` and `alternatives` measure the
calls that could keep less, and `exactness` rejects those that cost precision. `report` prints it.
"""
