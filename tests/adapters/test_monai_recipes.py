"""The recipes in docs/monai-outputs.md give what MONAI gives for a network with one tensor."""

import json
import re

import pytest
import torch
from monai import bundle
from monai.inferers import SaliencyInferer
from monai.visualize import GradCAM, OcclusionSensitivity
from torch import nn

from tests.adapters.test_monai_inference import Seg
from tests.test_docs import ROOT, blocks


@pytest.mark.filterwarnings("ignore:parsing config_file")
def test_the_bundles_config_runs_from_a_file(tmp_path, monkeypatch):
    code = blocks(ROOT / "docs" / "monai-outputs.md", "python")
    config = eval(re.search(r"^config = (\{.*?^\})", code, re.M | re.S)[1])
    engines = "tests.adapters.test_monai_engines"
    config["network"] = {"_target_": f"{engines}.Structured"}
    config["loader"] = {"_target_": f"{engines}.images"}
    config["evaluator"]["val_handlers"] = [{"_target_": "MetricsSaver", "save_dir": str(tmp_path)}]
    (tmp_path / "evaluate.json").write_text(json.dumps(config))
    (tmp_path / "metadata.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # The bundle adds to sys.path, which this restores.
    bundle.run(config_file="evaluate.json", meta_file="metadata.json")
    assert (tmp_path / "metrics.csv").read_text().split() == ["dice,1.0"]


class Classifier(nn.Sequential):
    def forward(self, x):
        return Seg(logits=super().forward(x), features=x)


@pytest.mark.parametrize(
    "explain",
    [
        lambda network, x: GradCAM(network, target_layers="1")(x),
        lambda network, x: SaliencyInferer("GradCAM", "1")(x, network),
        lambda network, x: OcclusionSensitivity(network, mask_size=2, verbose=False)(x),
    ],
    ids=["GradCAM", "SaliencyInferer", "OcclusionSensitivity"],
)
@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
def test_a_hook_gives_a_tool_its_one_tensor(explain):
    layers = nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 1), nn.Flatten(), nn.Linear(32, 3)
    network, x = Classifier(*layers), torch.rand(1, 1, 4, 4)
    with network.register_forward_hook(lambda module, args, output: output.logits):
        actual = explain(network, x)
    torch.testing.assert_close(actual, explain(nn.Sequential(*layers), x))
    assert type(network(x)) is Seg
