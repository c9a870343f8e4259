"""The steps that let a model run with what `cast` kept."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from modelkit._modules.placement import module_dtype
from modelkit._tensors import find_tensors, map_arguments
from modelkit._torch.autograd import version_while_compiling
from modelkit.amp._autocast import HALF, autocast_devices
from modelkit.amp._cast.mixing import Treatment, current_mixing, run_mixing
from modelkit.amp._cast.norms import NormWatch
from modelkit.amp._cast.overflow import check_fits
from modelkit.amp._cast.wide import Exact, Large, mark, redirect_to_float32, unmark
from modelkit.amp._steps.forward import Call, Step, steps_of
from modelkit.amp._steps.widening import run_in_float32

Path = tuple[str, ...]
"""The attributes that lead from a module to one of its tensors."""
_NORM_OVERFLOWS = (
    "The result of a float32 norm is too large for float16. If its weights were loaded after the "
    "cast, call cast again with the same arguments. Otherwise add a module that holds the norm and "
    "the layer after it to float32=."
)


class CastStep:
    """Base class of the steps that `cast` attaches. `optimize` keeps them, outside its own."""


class _MethodsToo(CastStep):
    """A step that also runs around the module's other public methods, such as `decode`."""

    __call__: Step

    def around_method(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        # A method without a tensor, such as `save_pretrained`, has to see the weights as they are.
        if any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
            return self(module, call, *args, **kwargs)
        return call(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class PlainResults(CastStep):
    """The root module's step: turn marked outputs back into plain tensors for the caller.

    Outputs may be float32, and a diffusion sampler feeds them back in. So this step also lets the
    model accept float32 inputs.
    """

    adapts: bool = True
    """Stand in for `Adapting`, which a model that was stored before 0.4.0 lacks."""

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if any(map(_is_float32_data, (*args, *kwargs.values()))) and not autocast_devices():
            result = run_mixing(module, Treatment(marks_all=True), call, args, kwargs)
        elif self.adapts:
            result = run_mixing(module, Treatment(), call, args, kwargs)
        else:
            result = call(*args, **kwargs)
        is_marked = any(isinstance(tensor, Exact) for tensor in find_tensors(result))
        return map_arguments(unmark, result) if is_marked else result


@dataclasses.dataclass(frozen=True)
class Adapting(_MethodsToo):
    """Run a half module in the `Mixing` mode, so that it accepts float32 values, marked or not.

    Each such module has its own step, since the user, or a checkpoint in backward, may call it from
    outside the model's `forward`.
    """

    holds_large: bool
    """Something below it was named in `float32=`, whose weights it may read directly."""

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        return run_mixing(module, Treatment(False, (), self.holds_large), call, args, kwargs)


@dataclasses.dataclass(frozen=True)
class InFloat32(_MethodsToo):
    """Run a module whose weights all stayed in float32 on float32 inputs, and mark its results."""

    is_large: bool
    """Its results may be too large for float16, unless its ops show that it is a norm."""
    is_inner: bool = False
    """It lies inside another float32 module, and marks its results only if called from outside."""
    peaks: tuple[tuple[Path, float], ...] | None = None
    """The largest magnitude in each of its weights, from which `NormWatch` bounds its results.

    None if it has weights in several layers, and so is not a single norm, or if not `is_large`.
    """

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        mode = current_mixing()
        # If `are_parameters_large` is set, the caller is a half module above the outer float32
        # module, and has called this one directly. The outer step will then not mark the results.
        is_inner = self.is_inner and not (mode is not None and mode.treatment.are_parameters_large)
        if is_inner and not any(t.dtype in HALF for t in find_tensors((args, kwargs))):
            return run_in_float32(call, args, kwargs)
        watch = None
        if self.is_large and self.peaks is not None:
            watch = NormWatch([(_follow(module, path), peak) for path, peak in self.peaks])

        widened: list[Tensor] = []

        def watched(*args: Any, **kwargs: Any) -> Any:
            widened.extend(find_tensors((args, kwargs)))
            if watch is None:
                return call(*args, **kwargs)
            with watch:
                return call(*args, **kwargs)

        def kind_of(tensor: Tensor) -> type[Exact]:
            if watch is None or not watch.is_in_range(tensor):
                return Large if self.is_large else Exact
            # The bound fails if the weights have grown, or the statistics are not the input's own.
            check_fits(unmark(tensor), _NORM_OVERFLOWS)
            return Exact

        if mode is None:
            result = run_in_float32(watched, args, kwargs)
        else:
            treatment = Treatment(are_results_large=self.is_large)
            result = run_mixing(module, treatment, run_in_float32, (watched, args, kwargs), {})
        # What it wrote to a float16 argument has been copied back, and may have overflowed there.
        for given, wide in zip(find_tensors((args, kwargs)), widened, strict=False):
            if self.is_large and given.dtype == torch.float16 and version_while_compiling(wide):
                (redirect_to_float32 if mode is None else mode.note_write)(given, unmark(wide))
        return _marked(result, kind_of)


@dataclasses.dataclass(frozen=True)
class Mixed(_MethodsToo):
    """For a module that holds kept tensors among half ones."""

    large: tuple[Path, ...]
    """Those of them whose results may be too large for float16."""

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        large = tuple(_follow(module, path) for path in self.large)
        mode = current_mixing()
        treatment = Treatment(True, large, mode is not None and mode.treatment.are_parameters_large)
        result = run_mixing(module, treatment, call, args, kwargs)
        return _marked(
            result, lambda t: Large if isinstance(t, Large) or treatment.is_large(t) else Exact
        )


@dataclasses.dataclass(frozen=True)
class HalfInputs(CastStep):
    """For a recurrent layer, which checks its input's dtype before any op could adapt it."""

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        dtype = module_dtype(module)

        def narrow(tensor: Tensor) -> Tensor:
            if tensor.dtype != torch.float32:
                return tensor
            if isinstance(tensor, Large) and dtype == torch.float16:
                check_fits(unmark(tensor))
            return unmark(tensor).to(dtype)

        mode = current_mixing()
        if mode is not None:
            args, kwargs = map_arguments(mode.current, (args, kwargs))
        args, kwargs = map_arguments(narrow, (args, kwargs))
        return call(*args, **kwargs)


def _is_float32_data(value: Any) -> bool:
    """Return whether `value` is a float32 tensor with at least two dimensions.

    Vectors and scalars are timesteps and the like, which even a half model expects in float32.
    """
    return isinstance(value, Tensor) and value.dtype == torch.float32 and value.dim() > 1


def _follow(value: Any, path: Path) -> Any:
    for name in path:
        value = getattr(value, name, None)
    return value


def _marked(result: Any, kind_of: Callable[[Tensor], type[Exact]]) -> Any:
    # A result with nothing to mark is passed on as it is, since it may be the caller's own list.
    if not any(tensor.dtype == torch.float32 for tensor in find_tensors(result)):
        return result
    return map_arguments(lambda t: mark(t, kind_of(t)) if t.dtype == torch.float32 else t, result)


def cast_steps(module: nn.Module) -> list[Step]:
    return [step for step in steps_of(module) if isinstance(step, CastStep)]
