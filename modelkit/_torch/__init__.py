"""The private parts of torch that we use, by topic. `tests/torch_internals` tests each."""
