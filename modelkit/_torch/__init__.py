"""Every use of a private part of torch, by topic. `tests/torch_internals` fails if one changes."""
