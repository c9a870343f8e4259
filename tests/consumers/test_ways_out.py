"""The rows of "What no dict can do" in docs/outputs.md for TorchScript and pipelines."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from modelkit import ModelOutput
from tests.samples import Out, assert_output, batch


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript():
    class Direct(nn.Module):
        def forward(self, x):
            return Out(sample=x * 2, loss=x.sum())

    class Branched(nn.Module):
        def forward(self, x):
            fields = {"sample": x * 2, "loss": x.sum()}
            if torch.jit.is_scripting():
                return fields
            else:
                return Out(fields)

    with pytest.raises((OSError, RuntimeError)):
        torch.jit.script(Direct())
    assert_output(Branched()(batch()), Direct()(batch()))
    assert_output(Out(torch.jit.script(Branched())(batch())), Direct()(batch()))


class Scores(ModelOutput):
    logits: torch.Tensor


class Listener(transformers.PreTrainedModel):
    def __init__(self):
        super().__init__(transformers.PreTrainedConfig(num_labels=2))
        self.head = nn.Linear(4, 2)
        self.post_init()

    def forward(self, input_values):
        return Scores(self.head(input_values))


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_pipeline_of_transformers(batch_size):
    model, clips = Listener(), torch.randn(2, 4)
    expected = model(clips).logits.softmax(1).amax(1).tolist()
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    pipeline = transformers.pipeline(
        "audio-classification", model, feature_extractor=extractor, device="cpu"
    )
    inputs = list(np.asarray(clips))
    with pytest.raises(AttributeError, match="'dict' object has no attribute 'logits'"):
        pipeline(inputs)
    model.register_forward_hook(lambda module, args, out: transformers.utils.ModelOutput(out))
    results = pipeline(inputs, batch_size=batch_size)
    assert [labels[0]["score"] for labels in results] == pytest.approx(expected)
