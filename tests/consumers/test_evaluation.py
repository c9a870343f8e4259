import pytest
import torch
from torch.utils.data import default_collate

from tests.consumers.evaluations import DATA, step
from tests.samples import Net, assert_output
from tests.two_ranks import run_two_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_two_ranks("tests.consumers.evaluations", tmp_path_factory.mktemp("ranks"))


@pytest.mark.slow
@pytest.mark.parametrize("library", ["accelerate", "lightning"])
def test_gather_gives_one_processs_evaluation(ranks, library):
    expected = step(Net(), default_collate(DATA))
    for outcomes in ranks:
        assert not isinstance(outcomes[library], str), outcomes[library]
        seen, whole = outcomes[library]
        assert 2 * seen > len(DATA) > seen
        assert (whole["file"], torch.equal(whole["id"], expected["id"])) == (expected["file"], True)
        assert_output(whole["out"], expected["out"])
