"""Apply the fixes to diffusers as a whole or not at all, and take them off again."""

import contextlib
import copy
import importlib
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType
from typing import Any

import diffusers
import torch

from modelkit._modules.placement import module_device, module_dtype
from modelkit._torch.modules import is_replica, replica_with
from modelkit.adapters.diffusers import _outputs

_undo: contextlib.ExitStack | None = None


def patch() -> contextlib.AbstractContextManager[Any]:
    """Make diffusers' models run under DataParallel, and its outputs behave as mappings.

    It takes effect at once and for the whole process, and a second call does nothing. In a `with`
    statement, what this call changed is put back at the end. It covers classes that are defined
    before or after it.

    An output is then built from a dict or pairs without nesting, and a required field that is left
    out is None. Setting a field to None removes its key. Outside replicas, `.dtype` and `.device`
    keep diffusers' answers, which pipelines rely on. A model that calls `next(self.parameters())`
    still fails in a replica: use `module_dtype(self)` there.

    Returns:
        A context manager, which you may ignore.

    Raises:
        RuntimeError: This version of diffusers differs from what the patch expects. Nothing is
            changed.

    Examples:
        >>> from diffusers.models.unets.unet_2d import UNet2DOutput
        >>> with patch():
        ...     UNet2DOutput([("sample", 1)]).copy()
        UNet2DOutput(sample=1)
    """
    global _undo
    if _undo is not None:
        return contextlib.nullcontext()
    with contextlib.ExitStack() as undo:
        try:
            _patch_helpers(undo)
            _patch_outputs(undo)
        except Exception as error:
            raise RuntimeError(
                f"The fixes do not fit diffusers {diffusers.__version__}, so nothing was patched "
                f"({error!r}). Upgrade modelkit, or use diffusers 0.38 to 0.44."
            ) from error
        _undo = undo.pop_all()
    return _Patched()


def unpatch() -> None:
    """Put back everything that `patch` changed. Does nothing if diffusers is not patched."""
    global _undo
    if _undo is not None:
        _undo.close()
        _undo = None


class _Patched(contextlib.AbstractContextManager[None]):
    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        unpatch()


def _replace(undo: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type) and name not in vars(owner):
        setattr(owner, name, value)
        undo.callback(delattr, owner, name)
    else:
        old = vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
        setattr(owner, name, value)
        undo.callback(setattr, owner, name, old)


def _expect(condition: bool, change: str) -> None:
    if not condition:
        raise TypeError(change)


def _helper(parameter: Any, *, stock: Any = None, query: Any = None, is_replica: Any = None) -> Any:
    # This code runs with diffusers' globals. Pipelines rely on the stock answers for offloaded
    # models, so only a replica gets ours.
    if is_replica(parameter):
        answer = query(parameter, default=None)
        if answer is not None:
            return answer
    return stock(parameter)


def _patch_helpers(undo: contextlib.ExitStack) -> None:
    """Make diffusers' `get_parameter_dtype` and `get_parameter_device` work in replicas.

    Other modules have imported these functions by name, so their `__code__` is replaced in place.
    """
    utils = importlib.import_module("diffusers.models.modeling_utils")
    queries: dict[str, Callable[..., Any]] = {"dtype": module_dtype, "device": module_device}
    for name, query in queries.items():
        helper = getattr(utils, f"get_parameter_{name}")
        code = helper.__code__
        is_known = code.co_argcount == 1 and not (code.co_kwonlyargcount or code.co_freevars)
        _expect(is_known, f"get_parameter_{name} is no longer a plain function of a module")
        stock = FunctionType(code, helper.__globals__)
        defaults = {"stock": stock, "query": query, "is_replica": is_replica}
        _replace(undo, helper, "__kwdefaults__", defaults)
        _replace(undo, helper, "__code__", _helper.__code__)

    model = utils.ModelMixin()
    model.register_buffer("steps", torch.zeros(1, dtype=torch.float64, device="cpu"))
    replica = replica_with(model, {"weight": torch.zeros(1, dtype=torch.float16, device="cpu")})
    _expect(replica.dtype == torch.float16, "ModelMixin.dtype bypasses get_parameter_dtype")


def _patch_outputs(undo: contextlib.ExitStack) -> None:
    base = importlib.import_module("diffusers.utils.outputs").BaseOutput
    _expect(base.__bases__ == (OrderedDict,), "BaseOutput is no longer an OrderedDict")
    _expect("__new__" not in vars(base), "BaseOutput has a __new__ of its own")
    undo.callback(_outputs.restore_inits)
    for name, method in _outputs.METHODS.items():
        _replace(undo, base, name, method)

    cls = importlib.import_module("diffusers.models.autoencoders.vae").DecoderOutput
    output = copy.copy(cls(iter([("sample", 1)])))
    output.update(commit_loss=2)
    is_whole = (output.sample, output.to_tuple()) == (1, (1, 2))
    _expect(is_whole, "BaseOutput keeps its values in another way")
