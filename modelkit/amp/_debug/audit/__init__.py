"""Measure what a forward pass keeps for backward, and where half precision becomes float32.

Read the files in this order:

1. `run` has `audit` itself, and `report` has the result and how it prints.
2. `measure` runs one forward pass, while `ledger` records each allocation.
3. `sandbox` gives that pass a copy of the model, which `copying` makes.
4. `real` runs the pass on the model's device, and `simulation` on a fake GPU. `caches` removes the
   fake tensors that a simulation leaves behind.
5. `advice` and `alternatives` measure the calls that could keep less, and `exactness` rejects those
   that cost precision. `formulas` finds hand-written norms and activations that keep much.
"""
