import pytest
import torch
from torch._dynamo.exc import TorchDynamoException

IS_OLD = torch.__version__ < "2.14"


def on_old_torch(raises):
    """The mark of a test that passes from torch 2.14, and before that fails in this way."""
    # Of the older versions only 2.7 is tested. Some of those in between may pass.
    strict = torch.__version__ < "2.8"
    return pytest.mark.xfail(IS_OLD, reason="needs a newer torch", raises=raises, strict=strict)


needs_newer_compile = on_old_torch(TorchDynamoException)

# The test's reference run, without modelkit, raises on torch 2.7.
fails_in_old_torch = pytest.mark.xfail(
    IS_OLD, reason="fails without modelkit too", raises=RuntimeError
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
