"""A trainer saves again while its checkpoint is being loaded."""

import json
import os
import threading
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn

from modelkit import CheckpointError, LoadReport, load_state_dict
from modelkit._checkpoint.read.handle import Handle
from tests.checkpoint.models import assert_same, linears, refused, snapshot
from tests.checkpoint.test_meta import on_meta
from tests.marks import mostly_slow

SAVERS = {
    "torch": torch.save,
    "old format": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": lambda state, path: path.write_bytes(safetensors.torch.save(state)),
}


def net():
    return linears(*"abc")


@pytest.fixture(params=mostly_slow(SAVERS, "torch", "safetensors"))
def save(request):
    """Overwrites a file in place, and moves its time on even if the system's clock is coarse."""

    def save(state, path):
        before = path.stat().st_mtime_ns if path.exists() else 0
        SAVERS[request.param](state, path)
        os.utime(path, ns=(before, before + 10**9))

    return save


def save_shards(state, folder, save):
    """One shard for each of the model's children."""
    shard_of = {key: f"{key[0]}.shard" for key in state}
    for name in set(shard_of.values()):
        save({key: value for key, value in state.items() if shard_of[key] == name}, folder / name)
    (folder / "model.index.json").write_text(json.dumps({"weight_map": shard_of}))


@pytest.fixture
def at_read(monkeypatch):
    """`at_read(n, action)` acts before the nth read of some bytes. Returns whether it has."""
    stock, lock = Handle.read_into, threading.Lock()

    def arm(number, action):
        def read_into(*args):
            with lock:
                calls.append(None)
                if len(calls) == number + 1:
                    action()
            stock(*args)

        calls = []
        monkeypatch.setattr(Handle, "read_into", read_into)
        return lambda: len(calls) > number

    return arm


@pytest.mark.parametrize("device", ["cpu", "meta", "partly meta"])
@pytest.mark.parametrize("change", ["overwrite", "truncate"])
def test_a_file_that_changes_at_any_read_is_refused(change, device, save, at_read, tmp_path):
    def act():
        save(snapshot(net()), path) if change == "overwrite" else os.truncate(path, 0)

    path = tmp_path / "last.pt"
    for number in range(100):
        save(source := snapshot(net()), path)
        model, has_acted = on_meta(net) if device == "meta" else net(), at_read(number, act)
        model.b.to("cpu" if device == "cpu" else "meta")
        before = snapshot(model)
        try:
            load_state_dict(model, path)
        except CheckpointError as error:
            message = str(error)
        else:
            break
        assert "last.pt changed while it was being read. The model is as it was" in message
        assert_same(model.state_dict(), before)
    assert number >= 6
    assert not has_acted()
    assert_same(model.state_dict(), source)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_file_that_is_replaced_by_a_rename_loads_as_it_was(device, save, at_read, tmp_path):
    save(source := snapshot(net()), path := tmp_path / "last.pt")
    save(snapshot(net()), tmp_path / "next.pt")
    has_acted = at_read(0, lambda: os.replace(tmp_path / "next.pt", path))
    load_state_dict(model := net().to(device), path)
    assert has_acted()
    assert_same(model.state_dict(), source)


def test_a_file_that_is_saved_again_during_the_copy_has_been_read(save, tmp_path):
    save(source := snapshot(net()), path := tmp_path / "last.pt")
    (model := net()).b.register_load_state_dict_pre_hook(lambda *_: save(snapshot(net()), path))
    load_state_dict(model, path)
    assert_same(model.state_dict(), source)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("change", ["overwrite", "replace"])
def test_a_shard_that_changes_says_if_the_model_is_mixed(change, device, save, at_read, tmp_path):
    def act():
        save(snapshot(linears("c")), tmp_path / ("c.shard" if change == "overwrite" else "next"))
        if change == "replace":
            os.replace(tmp_path / "next", tmp_path / "c.shard")

    outcomes = set()
    for number in range(100):
        save_shards(source := snapshot(net()), tmp_path, save)
        model, has_acted = net().to(device), at_read(number, act)
        before = snapshot(model)
        try:
            load_state_dict(model, tmp_path)
        except CheckpointError as error:
            message = str(error)
        else:
            break
        assert "c.shard changed while" in message
        outcomes.add(is_mixed := message.startswith("Module now has a mix of old and new"))
        if not is_mixed:
            assert_same(model.state_dict(), before)
    assert not has_acted()
    assert_same(model.state_dict(), source)
    assert (True in outcomes) == (device == "cpu")


def test_shards_that_a_hook_saves_again_are_rolled_back(save, tmp_path):
    save_shards(snapshot(net()), tmp_path, save)
    model = net()
    model.b.register_load_state_dict_pre_hook(
        lambda *_: save_shards(snapshot(net()), tmp_path, save)
    )
    with refused(model, "changed while it was being read. The model is as it was"):
        load_state_dict(model, tmp_path)


def test_shards_that_are_deleted_meanwhile_still_load(save, at_read, tmp_path):
    save_shards(source := snapshot(net()), tmp_path, save)
    has_acted = at_read(0, lambda: [path.unlink() for path in tmp_path.iterdir()])
    load_state_dict(model := net(), tmp_path)
    assert has_acted()
    assert_same(model.state_dict(), source)


@pytest.mark.parametrize("hook", [None, "torch's", "on meta"])
def test_no_more_than_one_shard_is_in_memory(hook, save, monkeypatch, tmp_path):
    def allocate(handle, size):
        storage = stock(handle, size)
        if size == 2 * 1000 * 4:
            alive.add(storage)
            counts.append(len(alive))
        return storage

    stock, alive, counts = Handle.allocate, weakref.WeakSet(), []
    monkeypatch.setattr(Handle, "allocate", allocate)
    source, model = (linears(*"abcdef", width=1000) for _ in range(2))
    if hook == "torch's":
        for one in source, model:
            nn.utils.parametrizations.weight_norm(one.a)
    save_shards(source.state_dict(), tmp_path, save)
    if hook == "on meta":
        model.to("meta").a.register_load_state_dict_post_hook(lambda *_: None)
    load_state_dict(model, tmp_path)
    assert max(counts) == 1 + (hook == "torch's")
    assert_same(model.state_dict(), source.state_dict())


def test_empty_tensors_in_shards_are_matched_by_key(save, tmp_path):
    saved, model = net(), net()
    for width in range(4):
        for each in saved, model:
            each.a.register_buffer(f"empty{width}", torch.zeros(0, width))
    save_shards(saved.state_dict(), tmp_path, save)
    assert load_state_dict(model, tmp_path) == LoadReport()
    assert_same(model.state_dict(), saved.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torch", "safetensors"])
def test_against_a_trainer_with_its_own_timing(name, tmp_path):
    def wide(value):
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(20)))
        return model.requires_grad_(False).apply(lambda m: [p.fill_(value) for p in m.parameters()])

    def train():
        while not done.wait(0.05):
            for state in states:
                SAVERS[name](state, path)

    states, path, done = (
        [wide(n).state_dict() for n in (1, 2)],
        tmp_path / "last",
        threading.Event(),
    )
    SAVERS[name](states[0], path)
    (trainer := threading.Thread(target=train)).start()
    try:
        for _ in range(20):
            model, expected = wide(0), [{1}, {2}]
            try:
                load_state_dict(model, path)
            except CheckpointError:
                expected = [{0}]
            assert {v for p in model.parameters() for v in p.unique().tolist()} in expected
    finally:
        done.set()
        trainer.join()
