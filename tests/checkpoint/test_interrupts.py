"""Ctrl-C leaves a model wholly old or wholly new, wherever it falls and however often."""

import signal
import sys
import threading

import pytest
import torch

from modelkit import CheckpointError, load_state_dict
from modelkit._checkpoint.apply import plain
from tests.checkpoint.models import assert_same, linears, snapshot


def interrupted(call, first):
    """Send Ctrl-C at each of a call's tensor copies from the one with this number on."""
    copies = 0

    def profile(frame, event, function):
        nonlocal copies
        if event == "c_call" and function.__name__ == "copy_":
            copies += 1
            if copies > first:
                signal.raise_signal(signal.SIGINT)

    def handler(*_):
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGINT, handler)
    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        assert signal.signal(signal.SIGINT, previous) is handler
    return False


@pytest.mark.parametrize("hooked", ["", "b", "norm", None], ids=["root", "child", "torch", "none"])
def test_the_model_is_never_mixed(hooked):
    def build():
        model = linears(*"abc")
        if hooked == "norm":
            torch.nn.utils.parametrizations.weight_norm(model.b)
        elif hooked is not None:
            model.get_submodule(hooked).register_load_state_dict_post_hook(lambda *_: None)
        return model

    outcomes, source = [], snapshot(build())
    while True:
        before = snapshot(model := build())
        if not interrupted(lambda model=model: load_state_dict(model, source), len(outcomes)):
            break
        outcomes.append(torch.equal(model.a.weight, source["a.weight"]))
        assert_same(model.state_dict(), source if outcomes[-1] else before)
    assert set(outcomes) == {"norm": {False, True}, None: {True}}.get(hooked, {False})


@pytest.mark.parametrize("first", range(6))
def test_a_second_interrupt_waits_for_the_rollback(first):
    def interrupt(*_):
        armed.append(True)
        raise KeyboardInterrupt

    def profile(frame, event, function):
        if armed and event == "c_call" and function.__name__ == "copy_":
            armed.append(True)
            if len(armed) > first + 1:
                signal.raise_signal(signal.SIGINT)

    armed, before = [], snapshot(model := linears(*"abc"))
    model.register_load_state_dict_post_hook(interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(profile)
    try:
        with pytest.raises(KeyboardInterrupt):
            load_state_dict(model, linears(*"abc").state_dict())
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, previous)
    assert len(armed) > first + 1
    assert_same(model.state_dict(), before)


def test_a_load_in_another_thread():
    model, source = linears("a"), linears("a").state_dict()
    (thread := threading.Thread(target=load_state_dict, args=(model, source))).start()
    thread.join()
    assert_same(model.state_dict(), source)


def test_a_plain_copy_that_fails_all_the_same_is_not_called_harmless(monkeypatch):
    def out_of_memory(value, target):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(plain, "own_shard", out_of_memory)
    with pytest.raises(CheckpointError, match=r"^Module now has a mix.*OutOfMemoryError"):
        load_state_dict(linears("a"), linears("a").state_dict())
