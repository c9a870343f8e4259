import os
import pickle
import re
import subprocess
import sys
import zipfile

import pytest
import safetensors.torch
import torch
from huggingface_hub import save_torch_state_dict
from torch import nn

from modelkit import load_state_dict, state_dict
from tests.checkpoint.models import Model, assert_same, linears, refused
from tests.wrapping import fsdp2

WRITERS = {
    "model.pt": torch.save,
    "legacy.pt": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "model.safetensors": safetensors.torch.save_file,
    "model.sft": safetensors.torch.save_file,
    "MODEL.SAFETENSORS": safetensors.torch.save_file,
    "model": safetensors.torch.save_file,
    "safetensors.pt": safetensors.torch.save_file,
    "pickle.safetensors": torch.save,
}


@pytest.mark.parametrize("as_path", [str, lambda path: path])
@pytest.mark.parametrize("name", WRITERS)
def test_a_file_loads_and_is_let_go(name, as_path, tmp_path):
    source, model = state_dict(linears("a", "b")), linears("a", "b")
    WRITERS[name](source, path := tmp_path / name)
    load_state_dict(model, as_path(path))
    path.write_bytes(bytes(path.stat().st_size))
    assert_same(model.state_dict(), source)


def test_a_file_keeps_extra_state(tmp_path):
    trained, model = Model(), Model()
    torch.save({"epoch": 3, "model": state_dict(trained)}, path := tmp_path / "last.pt")
    load_state_dict(model, path)
    assert_same(model.state_dict(), trained.state_dict())


def test_a_file_from_a_gpu_loads_without_one(tmp_path, monkeypatch):
    source, model = state_dict(linears("a")), linears("a")
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:99")
        torch.save(source, path := tmp_path / "model.pt")
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(path)
    load_state_dict(model, path)
    assert_same(model.state_dict(), source)


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file(name, kept, tmp_path):
    WRITERS[name](state_dict(linears("a")), path := tmp_path / name)
    os.truncate(path, int(path.stat().st_size * kept))
    with refused(model := linears("a"), f"Cannot read .*{name}: it is truncated"):
        load_state_dict(model, path)


@pytest.mark.parametrize("protocol", [1, 3, 4, 5])
@pytest.mark.parametrize("is_zip", [True, False])
def test_another_pickle_protocol_and_the_advice(protocol, is_zip, tmp_path):
    source, model, path = state_dict(linears("a")), linears("a"), tmp_path / "model.pt"
    options = {"_use_new_zipfile_serialization": is_zip}
    torch.save(source, path, pickle_protocol=protocol, **options)
    if protocol != 3:
        with refused(model, f"pickle_protocol=.*{protocol}.*again without that") as caught:
            load_state_dict(model, path)
        assert not re.search("truncated|weights_only", str(caught.value))
        torch.save(source, path, **options)
    load_state_dict(model, path)
    assert_same(model.state_dict(), source)


@pytest.mark.slow
def test_a_file_of_dtensors_is_not_called_truncated(process_group, tmp_path):
    torch.save(fsdp2(nn.Linear(2, 2)).state_dict(), path := tmp_path / "rank0.pt")
    with refused(model := nn.Linear(2, 2), "one rank's shard"):
        load_state_dict(model, path)
    # A process that has not imported DTensor does not have it on torch's allowlist.
    code = f"import torch, modelkit; modelkit.load_state_dict(torch.nn.Linear(2, 2), {str(path)!r})"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "weight is one rank's shard" in error


def test_a_dtype_that_safetensors_does_not_know(tmp_path):
    safetensors.torch.save_file(state_dict(linears("a")), path := tmp_path / "model.sft")
    path.write_bytes(path.read_bytes().replace(b'"F32"', b'"Q32"'))
    with refused(model := linears("a"), "safetensors says"):
        load_state_dict(model, path)


def other_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "text")


@pytest.mark.parametrize(
    ("write", "match"),
    [
        (lambda path: path.write_text("<html>Not found</html>"), "not what torch.save writes"),
        (lambda path: path.write_text("config: 1\nlayers: 2\n"), "not what torch.save writes"),
        (other_zip, "not what torch.save writes"),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), "not what torch.save writes"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec"), "git lfs pull"),
        (lambda path: torch.save(torch.ones(1), path), "holds a Tensor, not a mapping"),
        (lambda path: torch.save(nn.Linear(2, 2), path), r"pickled torch\.nn\..*Linear"),
        (lambda path: torch.jit.script(nn.Linear(2, 2)).save(path), r"torch\.jit\.load"),
    ],
)
def test_a_foreign_file(write, match, tmp_path):
    write(path := tmp_path / "model.pt")
    with refused(model := linears("a"), match):
        load_state_dict(model, path)


def test_a_missing_file_and_a_folder(tmp_path):
    with refused(model := linears("a"), "absent.pt", FileNotFoundError):
        load_state_dict(model, tmp_path / "absent.pt")
    with refused(model, "Pass the weights file", IsADirectoryError):
        load_state_dict(model, tmp_path)


def test_without_safetensors(tmp_path, monkeypatch):
    safetensors.torch.save_file(state_dict(linears("a")), path := tmp_path / "model.safetensors")
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    with refused(model := linears("a"), "pip install", ImportError):
        load_state_dict(model, path)


def damage(path, tensor):
    """Zero some of the bytes that a file has for `tensor`."""
    content = path.read_bytes()
    start = content.index(tensor.numpy().tobytes())
    path.write_bytes(content[:start] + bytes(64) + content[start + 64 :])


@pytest.mark.parametrize("name", ["last.pt", "pickle.safetensors"])
@pytest.mark.parametrize("key", ["a.weight", "b.bias"])
def test_a_damaged_weight_and_the_advice(key, name, tmp_path):
    source, model = state_dict(linears("a", "b", width=16)), linears("a", "b", width=16)
    torch.save({"zeros": torch.zeros(16), "model": source}, path := tmp_path / name)
    whole = path.read_bytes()
    damage(path, source[key])
    with refused(model, f"{name} is damaged.*Copy or download the file again"):
        load_state_dict(model, path, strict=False)
    path.write_bytes(whole)
    load_state_dict(model, path)
    assert_same(model.state_dict(), source)


def test_damage_to_what_is_not_loaded_does_no_harm(tmp_path):
    source, other = (state_dict(linears("a", "b", width=16)) for _ in range(2))
    torch.save({"ema": other, "model": source}, path := tmp_path / "last.pt")
    damage(path, other["a.weight"])
    damage(path, source["b.weight"])
    load_state_dict(model := linears("a", "b", width=16), path, select="model", ignore="b")
    assert torch.equal(model.a.weight, source["a.weight"])
    with refused(model, "damaged"):
        load_state_dict(model, path, select="ema")


def test_a_damaged_shard(tmp_path):
    source = state_dict(linears("a", "b", width=16))
    save_torch_state_dict(source, tmp_path, max_shard_size=200, safe_serialization=False)
    damage(max(tmp_path.glob("*.bin")), source["b.weight"])
    with refused(model := linears("a", "b", width=16), r"00002\.bin is damaged"):
        load_state_dict(model, tmp_path)


def test_a_file_that_was_saved_without_checksums(tmp_path):
    source, model = state_dict(linears("a")), linears("a")
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(source, path := tmp_path / "model.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    load_state_dict(model, path)
    assert_same(model.state_dict(), source)


def test_an_archive_that_was_packed_again(tmp_path):
    source, model = state_dict(linears("a", width=64)), linears("a", width=64)
    source["a.weight"].fill_(3)
    torch.save(source, tmp_path / "model.pt")
    with (
        zipfile.ZipFile(tmp_path / "model.pt") as stored,
        zipfile.ZipFile(path := tmp_path / "small.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in stored.namelist():
            packed.writestr(name, stored.read(name))
    load_state_dict(model, path)
    assert_same(model.state_dict(), source)


def test_an_old_file_whose_tensor_holds_a_zip_signature(tmp_path):
    model = nn.Module()
    model.register_buffer("table", torch.ones(22, dtype=torch.uint8))
    source = {"table": torch.tensor([*b"PK\x05\x06", *bytes(18)], dtype=torch.uint8)}
    WRITERS["legacy.pt"](source, path := tmp_path / "legacy.pt")
    assert zipfile.is_zipfile(path)
    load_state_dict(model, path)
    assert_same(model.state_dict(), source)
