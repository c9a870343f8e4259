import pytest
import torch

from tests.consumers.ranks import SCENARIOS, Model, shifted_weights, to_gather, train
from tests.samples import Out, Pair, assert_output, batch
from tests.two_ranks import run_two_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_two_ranks("tests.consumers.ranks", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_two_ranks_match_a_single_process(ranks, scenario, request):
    if scenario == "fsdp2" and torch.__version__ < "2.14":
        reason = "torch 2.8's float32 FSDP2 gradients are wrong on gloo, with plain tensors too"
        request.applymarker(pytest.mark.xfail(reason=reason))
    whole, expected_gradients = train(SCENARIOS[scenario][0](), batch())
    for rank, results in enumerate(ranks):
        out, gradients = results[scenario]
        assert_output(out, Pair({key: value.chunk(2)[rank] for key, value in whole.items()}))
        torch.testing.assert_close(gradients, expected_gradients)


def test_accelerate_gather(ranks):
    for results in ranks:
        assert_output(results["gather"], to_gather(batch()))


def test_a_checkpoint_of_fsdp1_shards(ranks):
    (plain := Model()).load_state_dict(shifted_weights())
    for results, x in zip(ranks, batch().chunk(2), strict=True):
        sample, state = results["checkpoint"]
        torch.testing.assert_close(sample, plain(Out(x)).sample)
        torch.testing.assert_close(state, plain.state_dict())
