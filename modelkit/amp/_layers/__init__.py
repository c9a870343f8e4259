"""Implement what `optimize` does to each kind of layer. `amp/_rules.py` says which gets what.

A layer's file has its maths, its step (the function that runs around its `forward`) and, for a
norm, its recipe (the function with which `recompute` rebuilds its output in backward).

Read `_group_norm` first, with the shared helpers in `_kernels`. Then read `_layer_norm`,
`_batch_norm` and `_instance_norm`. `_activations` extends a norm's recipe through activations and
dropout. `_upsample` covers upsampling, and `_sequential` lets that return half in a `Sequential`.
"""

from modelkit._stored import old_names

__getattr__ = old_names(__name__)
