import torch
from torch import nn

from tests.replicas import run_replicated
from tests.samples import Net, Out, Pair, Rich, assert_output, batch


def test_scatter(replica_device):
    x = batch().to(replica_device)
    parts = nn.parallel.scatter(Rich(x, Out(x + 1), scale="text"), [0, 0])
    for part, rows in zip(parts, x.chunk(2), strict=True):
        assert_output(part, Rich(rows, Out(rows + 1), scale="text"))


def test_gather(replica_device):
    x = batch().to(replica_device)
    parts = [Rich(rows, Out(rows + 1), extras={"a": rows}, scale=None) for rows in x.chunk(2)]
    assert_output(nn.parallel.gather(parts, 0), Rich(x, Out(x + 1), extras={"a": x}, scale=None))


class TakesAnOutput(Net):
    def forward(self, inputs):
        assert type(inputs) is Pair
        return super().forward(inputs.sample + inputs.hidden)


def test_replicas_give_one_models_output_and_gradients(replica_device):
    single, replicated = TakesAnOutput().to(replica_device), TakesAnOutput().to(replica_device)
    inputs = Pair(batch().to(replica_device), batch(seed=2).to(replica_device))
    expected, actual = single(inputs), run_replicated(replicated, inputs, device=replica_device)
    assert_output(actual, expected)
    expected.loss.sum().backward()
    actual.loss.sum().backward()
    torch.testing.assert_close(replicated.body.weight.grad, single.body.weight.grad)
