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

from modelkit import CheckpointError, load_state_dict, state_dict
from tests.checkpoint.models import Model, assert_same, linears, refused, snapshot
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


def test_each_dtype_of_safetensors(tmp_path):
    names = """bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32
    float64 complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"""
    dtypes = [getattr(torch, n) for n in (*names.split(), "float4_e2m1fn_x2") if hasattr(torch, n)]
    raw = torch.randint(2, (3, 16), dtype=torch.uint8)
    source = {f"as_{number}": raw.view(dtype).clone() for number, dtype in enumerate(dtypes)}
    safetensors.torch.save_file(source, path := tmp_path / "model.sft")
    model = nn.Module()
    for key, value in source.items():
        model.register_buffer(key, torch.zeros_like(raw).view(value.dtype))
    load_state_dict(model, path)
    assert all(torch.equal(buffer.view(torch.uint8), raw) for buffer in model.buffers())
    path.write_bytes(path.read_bytes().replace(b'"F32"', b'"Q32"'))
    with pytest.raises(CheckpointError, match="has the dtype Q32"):
        load_state_dict(model, path)


@pytest.mark.parametrize("spaces", [8, 1000])
def test_a_safetensors_header_that_begins_with_spaces(spaces, tmp_path):
    raw = safetensors.torch.save(source := state_dict(linears("a")))
    length = int.from_bytes(raw[:8], "little") + spaces
    (path := tmp_path / "model").write_bytes(length.to_bytes(8, "little") + b" " * spaces + raw[8:])
    assert safetensors.torch.load_file(path).keys() == source.keys()
    load_state_dict(model := linears("a"), path)
    assert_same(model.state_dict(), source)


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
    with refused(model, "holds no file that torch.save or safetensors wrote"):
        load_state_dict(model, tmp_path)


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
    with refused(model, f"{name}: it is damaged.*Copy or download the file again"):
        load_state_dict(model, path, strict=False)
    path.write_bytes(whole)
    load_state_dict(model, path)
    assert_same(model.state_dict(), source)


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_a_flipped_bit_in_the_directory_or_header(name, tmp_path):
    source, path = state_dict(linears("a")), tmp_path / name
    WRITERS[name](source, path)
    raw, refusals = path.read_bytes(), 0
    places = (
        range(raw.index(b"PK\x01\x02"), len(raw)) if name == "model.pt" else range(len(raw) - 24)
    )
    for place in places[::3]:
        path.write_bytes(raw[:place] + bytes([raw[place] ^ 1 << place % 8]) + raw[place + 1 :])
        before = snapshot(model := linears("a"))
        try:
            load_state_dict(model, path)
        except CheckpointError:
            refusals += 1
            assert_same(model.state_dict(), before)
        else:
            assert_same(model.state_dict(), source)
    assert refusals > 30


def test_a_tensor_that_claims_more_than_its_storage(tmp_path):
    class Overlong:
        def __reduce_ex__(self, protocol):
            rebuild, (storage, offset, _, *rest) = torch.ones(1).__reduce_ex__(protocol)
            return rebuild, (storage, offset, (2,), *rest)

    torch.save({"weight": torch.ones(2, 2), "bias": Overlong()}, path := tmp_path / "model.pt")
    with refused(model := nn.Linear(2, 2), "corrupted"):
        load_state_dict(model, path)


def test_a_file_with_another_byte_order_and_the_advice(tmp_path, monkeypatch):
    source, model = state_dict(linears("a")), linears("a")
    swapped = {key: torch.from_numpy(value.numpy().byteswap()) for key, value in source.items()}
    with monkeypatch.context() as patch:
        patch.setattr(sys, "byteorder", "big")
        torch.save(swapped, path := tmp_path / "model.pt")
    with refused(model, r"another byte order\. Pass torch\.load\(path\)"):
        load_state_dict(model, path)
    load_state_dict(model, torch.load(path))
    assert_same(model.state_dict(), source)


@pytest.mark.filterwarnings("ignore:Validating sparse")
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", ["model.pt", "legacy.pt"])
def test_views_and_odd_tensors_are_read_as_torch_reads_them(name, device, tmp_path, monkeypatch):
    # As on Windows.
    monkeypatch.delattr(os, "preadv", raising=False)
    base, model = torch.randn(6, 6), nn.Module()
    source = {
        "strided": base[1::2, 2:].t(),
        "scalar": base[3, 3],
        "expanded": base[5, :1].expand(4),
        "empty": base[:0],
        "conjugate": torch.randn(2, dtype=torch.complex64).conj(),
        "parameter": nn.Parameter(torch.randn(2).bfloat16()),
    }
    for key, value in source.items():
        model.register_buffer(key, torch.zeros(value.shape, dtype=value.dtype, device=device))
    WRITERS[name]({"model": source, "graph": base.to_sparse()}, tmp_path / name)
    load_state_dict(model, tmp_path / name)
    assert_same(model.state_dict(), source)


def test_a_damaged_shard(tmp_path):
    source = state_dict(linears("a", "b", width=16))
    save_torch_state_dict(source, tmp_path, max_shard_size=200, safe_serialization=False)
    damage(max(tmp_path.glob("*.bin")), source["b.weight"])
    with refused(model := linears("a", "b", width=16), r"00002\.bin: it is damaged"):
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
