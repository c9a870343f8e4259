import pytest
import torch

from modelkit.amp._layers import _kernels


@pytest.fixture(autouse=True)
def _rules(as_on_cuda):
    pass


@pytest.fixture(params=["cpu", "as on cuda", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """Norms take other kernels on a GPU. The second case takes their CPU counterparts."""
    if request.param == "as on cuda":
        monkeypatch.setattr(_kernels, "is_cpu", lambda tensor: False)
    # cuDNN may otherwise choose convolutions whose results differ from run to run.
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return request.param if request.param == "cuda" else "cpu"
