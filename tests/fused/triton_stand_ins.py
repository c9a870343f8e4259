"""Run the kernels without a GPU: in Triton's interpreter, or not at all but through its launcher.

TRITON_INTERPRET is never set. Triton reads it as each kernel is defined, its own included, so it
would change them for every later test in the process.
"""

import contextlib
import functools
import threading
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter, jit

from modelkit.amp._fused import kernels, launch, trust

IS_SUPPORTED = hasattr(interpreter, "_LangPatchScope")

_interpreted = functools.cache(interpreter.InterpretedFunction)
# The interpreter keeps the running program's id in a global.
_lock = threading.Lock()


@contextlib.contextmanager
def _launching(run):
    """Let CPU tensors take the fused path, with `run` in place of Triton's launch."""
    with (
        mock.patch.object(launch, "DEVICE_TYPE", "cpu"),
        mock.patch.object(jit.JITFunction, "run", run),
    ):
        yield


def _interpret(kernel, *args, **kwargs):
    with _lock, np.errstate(all="ignore"):
        _interpreted(kernel.fn).run(*args, **kwargs)


def _call(function, *args, **kwargs):
    return _interpreted(function.fn).rewrite()(*args, **kwargs)


def _convert(values, source, target, rounding_mode):
    """The interpreter truncates to bfloat16, where a GPU rounds to the nearest."""
    if target == tl.bfloat16:
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
    assert (source, target) == (tl.bfloat16, tl.float32)
    return values.astype(np.uint32) << 16


@contextlib.contextmanager
def interpreted():
    executor, unchanged = interpreter.GridExecutor, SimpleNamespace(restore=_nothing)
    with contextlib.ExitStack() as undo:
        # The interpreter would swap the language's functions at each launch, which is slow.
        for function in kernels.forward_apply, tl.sum:
            undo.callback(interpreter._patch_lang(function.fn).restore)
        for owner, name, value in (
            (interpreter, "_patch_lang", lambda function: unchanged),
            (interpreter, "_convert_float", _convert),
            (jit.JITFunction, "__call__", _call),
            # Its copies from and to a GPU would keep each tensor alive in a reference cycle.
            (executor, "_init_args_hst", lambda self, args, kwargs: (args, kwargs)),
            (executor, "_restore_args_dev", _nothing),
        ):
            undo.enter_context(mock.patch.object(owner, name, value))
        undo.enter_context(_launching(_interpret))
        yield


@contextlib.contextmanager
def counting():
    """Count the launches of each kernel."""
    counts, run = Counter(), launch._run

    def counted(name, *args, **kwargs):
        counts[name] += 1
        run(name, *args, **kwargs)

    with mock.patch.object(launch, "_run", counted):
        yield counts


@contextlib.contextmanager
def not_run(arch=90):
    """Go through Triton's own launcher up to the call of the driver. Nothing is computed.

    Gives a dict with an entry for each kernel that Triton would compile: a function that does so.
    """
    wanted, target = {}, GPUTarget("cuda", arch, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: wanted_id,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    # Triton keeps its compiled kernels by device, so no real one must find these.
    wanted_id = object()

    def note(kernel, key, signature, device, constants, options, attributes, warmup):
        source = kernel.ASTSource(kernel, signature, constants, attributes)
        wanted[kernel.__name__, key] = functools.partial(
            kernel.compile, source, target, options.__dict__
        )
        idle = SimpleNamespace(
            function=None, packed_metadata=None, run=_nothing, launch_metadata=_nothing
        )
        kernel.device_caches[device][0][key] = idle
        return idle

    with (
        _launching(jit.JITFunction.run),
        mock.patch.object(jit, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(jit.JITFunction, "_do_compile", note),
        mock.patch.object(trust, "_passes_check", return_value=True),
    ):
        yield wanted


def _nothing(*args):
    pass
