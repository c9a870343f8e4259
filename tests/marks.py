import pytest
import torch

# Seen to raise on torch 2.7 or 2.8 and to work from 2.14.
needs_newer_compile = pytest.mark.xfail(
    torch.__version__ < "2.14", reason="needs a newer torch.compile"
)

# The test's reference run, without modelkit, raises on torch 2.7.
fails_in_old_torch = pytest.mark.xfail(
    torch.__version__ < "2.14", reason="fails without modelkit too", raises=RuntimeError
)

# Before 2.10, faking a GPU that is not there aborts the process, so audit refuses to.
can_simulate = torch.__version__ >= "2.10" or torch.cuda.is_available()
needs_simulation = pytest.mark.xfail(
    not can_simulate,
    reason="needs torch 2.10",
    # A test that expects another error fails in its own check of the message.
    raises=(RuntimeError, AssertionError),
    strict=True,
)


def mostly_slow(cases, *fast):
    """The cases of a sweep, of which all but those in `fast` are left to `make test-slow`."""
    assert set(fast) <= set(cases)
    return [pytest.param(case, marks=() if case in fast else pytest.mark.slow) for case in cases]
