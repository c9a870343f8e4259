import pytest
import torch

# Seen to raise on torch 2.7 or 2.8 and to work from 2.14.
needs_newer_compile = pytest.mark.xfail(
    torch.__version__ < "2.14", reason="needs a newer torch.compile"
)

# Before 2.10, faking a GPU that is not there aborts the process, so audit refuses to.
can_simulate = torch.__version__ >= "2.10" or torch.cuda.is_available()
needs_simulation = pytest.mark.xfail(
    not can_simulate,
    reason="needs torch 2.10",
    raises=RuntimeError,
    strict=True,
)
