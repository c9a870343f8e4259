import pytest
import torch
from torch.utils.data import default_collate

from tests.consumers.evaluations import DATA, step
from tests.samples import Net, assert_output
from tests.test_docs import ROOT, blocks, run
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


@pytest.mark.slow
def test_the_guides_loop_prints_the_same_under_torchrun(tmp_path):
    page = ROOT / "docs" / "guides" / "training-loop.md"
    (tmp_path / "train.py").write_text(blocks(page, "python"))
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    printed = run(*torchrun, "--nproc-per-node", "2", "train.py", cwd=tmp_path)
    assert printed.endswith(blocks(page, "text"))
