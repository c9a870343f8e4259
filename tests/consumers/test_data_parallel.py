import re
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.replicas import run_replicated
from tests.samples import Net, Out, Pair, Rich, assert_output, batch

PAGE = (Path(__file__).parents[2] / "docs" / "outputs.md").read_text()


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


class Named(Net):
    def forward(self, x, shift=0, files=None):
        output = super().forward(x + shift)
        return Rich(output.sample, files, loss=output.loss.mean(), scale=None)


@pytest.mark.parametrize("hold", [str, lambda s: [s], lambda s: {"meta": ([s],)}])
def test_strings_that_torch_would_destroy_are_refused(replica_device, hold):
    parts = [Rich(batch(1).to(replica_device), hold(name), scale=None) for name in "ab"]
    with pytest.raises(TypeError, match=r'Rich\.hidden.*under "Strings in an output"'):
        nn.parallel.gather(parts, 0)
    assert "\n## Strings in an output\n" in PAGE
    assert Rich(pair for pair in parts[0].items()) == parts[0]


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("form", ["one tensor", "two tensors", "by position", "by keyword"])
def test_the_subclass_in_the_docs_keeps_them(replica_device, size, form):
    (code,) = (
        block for block in re.findall(r"```python\n(.*?)```", PAGE, re.S) if "Parallel" in block
    )
    exec(code, scope := {"torch": torch})
    model, x = Named().to(replica_device), batch(size).to(replica_device)
    files = list("abcde")[:size]
    args, kwargs = {
        "one tensor": ((x,), {}),
        "two tensors": ((x, x), {}),
        "by position": ((x, 1, files), {}),
        "by keyword": ((), {"x": x, "files": files}),
    }[form]
    parallel = scope["Parallel"](model)
    # These are the steps of DataParallel.forward, which takes none of them without a GPU.
    inputs, options = parallel.scatter(args, kwargs, [replica_device] * 2)
    replicas = parallel.replicate(model, [0] * len(inputs))
    outputs = [each(*a, **k) for each, a, k in zip(replicas, inputs, options, strict=True)]
    actual, expected = parallel.gather(outputs, replica_device), model(*args, **kwargs)
    assert (type(actual), actual.hidden) == (Rich, expected.hidden)
    assert actual.loss.shape == (min(size, 2),)
    gradients = [torch.autograd.grad(o.sample.sum(), model.head.weight) for o in (actual, expected)]
    torch.testing.assert_close((actual.sample, gradients[0]), (expected.sample, gradients[1]))
