import pytest


@pytest.fixture(autouse=True)
def _rules(as_on_cuda):
    pass
