"""Wrap the private parts of torch that modelkit uses. `tests/torch_internals` tests each.

Each file covers one topic, so read one when a caller leads to it. The most used are `modules.py`
(the dicts and hooks of `nn.Module`) and `graphs.py` (compile, TorchScript and pytree). The others:

- For outputs: `collation.py` and `tracing.py`.
- For checkpoints: `storage.py` and `unpickling.py`.
- For mixed precision: `autograd.py`, `functions.py`, `fakes.py`, `kernels.py` (fused kernels) and
  `mixing.py` (cast models).
- For its diagnostics: `operators.py` (the dispatcher), `retention.py` (what backward keeps) and
  `simulation.py` (a fake GPU).
"""
