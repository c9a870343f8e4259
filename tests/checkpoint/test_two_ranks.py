"""FSDP2 and DeepSpeed's tensor parallelism, in two processes."""

import pytest
import torch
from huggingface_hub import save_torch_state_dict

from modelkit import LoadReport
from tests.checkpoint.ranks import TOKENS, net
from tests.two_ranks import run_two_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.save({"epoch": 1, "model": net(1).state_dict()}, folder / "full.pt")
    (folder / "shards").mkdir()
    save_torch_state_dict(net(1).state_dict(), folder / "shards", max_shard_size=64)
    return run_two_ranks("tests.checkpoint.ranks", folder)


@pytest.mark.parametrize(
    "case",
    [
        "file",
        "meta",
        "hybrid",
        "checkpointed",
        "after a forward pass",
        "renamed",
        "shards",
        "offloaded",
        "hooked",
    ],
)
@pytest.mark.slow
def test_a_whole_checkpoint_loads_into_shards(ranks, case):
    for results in ranks:
        report, output = results[case]
        assert report == LoadReport()
        torch.testing.assert_close(output, net(1)(TOKENS))


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("missing everywhere", "3.bias"),
        ("missing on one rank", "3.bias"),
        ("lenient on different keys", "different keys"),
        ("no file on one rank", "none.pt"),
        ("overflow", "would misread"),
        ("failing on one rank", "ZeroDivisionError"),
        ("dropped", "such as 3.bias"),
    ],
)
@pytest.mark.slow
def test_a_refusal_is_the_same_on_every_rank(ranks, case, cause):
    for results in ranks:
        (kind, message), output = results[case]
        assert (kind, message) == ("CheckpointError", ranks[0][case][0][1])
        assert cause in message
        torch.testing.assert_close(output, net(2)(TOKENS))


@pytest.mark.slow
def test_deepspeeds_slices_are_not_taken_for_the_whole(ranks):
    for results in ranks:
        shape, messages = results["tensor parallel"]
        assert shape == (4, 8)
        assert ["tensor parallelism" in message for message in messages] == [True] * 4
