import pytest

from tests.nonfinite.helpers import MODES


@pytest.fixture(autouse=True)
def _rules(request):
    """CUDA's rules for autocast, unless the test asks for the CPU's own."""
    if "cpu_rules" not in request.fixturenames:
        request.getfixturevalue("as_on_cuda")


@pytest.fixture
def cpu_rules():
    """Under these, einsum has no rule of its own, and autocast casts the ops that it calls."""


@pytest.fixture(params=MODES, ids=lambda mode: mode.__name__)
def mode(request):
    return request.param
