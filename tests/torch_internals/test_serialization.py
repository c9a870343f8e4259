"""What the checkpoint reader takes for granted about `torch.save` and `torch.load`."""

import io
import os
import pickle

import pytest
import torch
from torch import nn

from modelkit import CheckpointError, load_state_dict
from modelkit._torch.unpickling import unpickle


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("content", "wording"),
    [
        (Calls(os.getcwd, ()), r"GLOBAL \S+getcwd whose module"),
        (nn.ReLU(), "persistent_load of storage"),
    ],
)
def test_the_wordings_that_choose_our_messages(content, wording):
    torch.save(content, stream := io.BytesIO(), _use_new_zipfile_serialization=False)
    stream.seek(0)
    # Three pickles of plain values come before the content.
    for _ in range(3):
        pickle.load(stream)
    with (
        torch.serialization.safe_globals([nn.ReLU]),
        pytest.raises(pickle.UnpicklingError, match=wording),
    ):
        unpickle(stream, None)


def test_an_allowlist_of_our_own_is_not_torchs():
    class Spy:
        def __new__(cls):
            with pytest.raises(pickle.UnpicklingError, match=r"made\.Up"):
                unpickle(io.BytesIO(call), None)
            return "made"

    call = b"cmade\nUp\n)R."
    assert unpickle(io.BytesIO(call), None, {"made.Up": Spy}) == "made"
    with torch.serialization.safe_globals([(dict, "made.Up")]):
        assert unpickle(io.BytesIO(call), None) == {}
        with pytest.raises(pickle.UnpicklingError, match=r"made\.Up"):
            unpickle(io.BytesIO(call), None, {})


def test_a_tensor_from_a_device_without_storages_comes_to_the_cpu(tmp_path):
    rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
    saved = Calls(rebuild, (torch.ones(1), torch.float32, "xla:0", False))
    torch.save({"weight": saved}, path := tmp_path / "a.pt")
    load_state_dict(model := nn.PReLU(), path)
    assert model.weight == 1


@pytest.mark.filterwarnings("ignore")
def test_the_indices_of_a_sparse_tensor_are_checked(tmp_path):
    sparse = torch.sparse_coo_tensor([[9]], [1.0], (2,), check_invariants=False)
    torch.save({"weight": torch.ones(1), "graph": sparse}, path := tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="inconsistent with indices"):
        load_state_dict(nn.PReLU(), path, strict=False)
