import pytest

from tests.nonfinite.helpers import MODES


@pytest.fixture(autouse=True)
def _rules(as_on_cuda):
    pass


@pytest.fixture(params=MODES, ids=lambda mode: mode.__name__)
def mode(request):
    return request.param
