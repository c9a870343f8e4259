"""What the checkpoint reader takes for granted about `torch.save` and `torch.load`."""

import mmap
import os
import pickle
import zipfile

import pytest
import torch
from torch import nn

from modelkit._checkpoint.read import checksums


class Calls:
    def __reduce__(self):
        return os.getcwd, ()


def old_format(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)


def cut_short(path):
    old_format({"a": torch.ones(100)}, path)
    os.truncate(path, path.stat().st_size - 8)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("write", "wording"),
    [
        (lambda path: torch.save(Calls(), path), r"GLOBAL \S+getcwd whose module"),
        (lambda path: torch.jit.script(nn.ReLU()).save(path), "TorchScript"),
        (lambda path: old_format(nn.ReLU(), path), "persistent_load of storage"),
        (lambda path: torch.save({}, path, pickle_protocol=4), "WeightsUnpickler error:"),
        (cut_short, "EOF"),
    ],
)
def test_the_wordings_that_choose_our_messages(write, wording, tmp_path):
    write(path := tmp_path / "a.pt")
    with (
        torch.serialization.safe_globals([nn.ReLU]),
        pytest.raises((pickle.UnpicklingError, RuntimeError), match=wording),
    ):
        torch.load(path, weights_only=True)


def test_a_mapped_files_storages_lie_where_its_records_do(tmp_path):
    torch.save([torch.ones(size) for size in (3, 5000, 7)], path := tmp_path / "a.pt")
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        records = [archive.getinfo(f"a/data/{number}") for number in range(3)]
        starts = [checksums._start_of_data(file, record) for record in records]
    addresses = [tensor.data_ptr() for tensor in torch.load(path, mmap=True)]
    [base] = {address - start for address, start in zip(addresses, starts, strict=True)}
    assert base % mmap.PAGESIZE == 0
