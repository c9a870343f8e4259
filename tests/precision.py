"""See on a CPU what mixed precision does on a GPU: its casting rules, its memory and its error."""

import contextlib
import copy
import weakref

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HALVES = [torch.float16, torch.bfloat16]
_UPSAMPLING = ["nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "trilinear3d"]
_UPSAMPLING += ["bicubic2d"]
_WIDENED = ["group_norm", "layer_norm", "rms_norm", "softmax.int"]
_WIDENED += [f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)]


@contextlib.contextmanager
def cuda_rules():
    """Make CPU autocast widen norms, softmax and upsampling, and lower einsum, as CUDA's does.

    Its own rules leave those ops alone, so a test of a float32 leak could not fail.
    """
    autocast_key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)

    def kernel(name):
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")

        def cast(value):
            if isinstance(value, (list, tuple)):
                return [cast(item) for item in value]
            if getattr(value, "dtype", None) not in (*HALVES, torch.float32):
                return value
            return value.to(torch.get_autocast_dtype("cpu") if name == "einsum" else torch.float32)

        def run(*args, **kwargs):
            with torch._C._ExcludeDispatchKeyGuard(autocast_key):
                return op(*cast(args), **kwargs)

        return run

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in [*_WIDENED, *(f"upsample_{mode}" for mode in _UPSAMPLING), "einsum"]:
            library.impl(name, kernel(name), "AutocastCPU")
        yield


class Meter(TorchDispatchMode):
    """The size of each living storage that an op has returned, and the peak of their sum."""

    def __init__(self):
        super().__init__()
        self.storages = {}
        self.live = self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self._add(leaf.untyped_storage(), leaf.dtype)
        self.peak = max(self.peak, self.live)
        return result

    def _add(self, storage, dtype):
        key = id(storage)
        if key not in self.storages:
            self.storages[key] = dtype, storage.nbytes(), weakref.ref(storage, lambda _: drop())
            self.live += storage.nbytes()

        def drop():
            self.live -= self.storages.pop(key)[1]

    def held(self, dtype=None):
        return sum(size for kind, size, _ in self.storages.values() if dtype in (None, kind))


def autocast(dtype, device="cpu"):
    """Autocast to `dtype`, or none for float32."""
    return contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(device, dtype)


def outputs_of(result):
    leaves = tree_leaves(result)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def train_step(model, args, dtype):
    with autocast(dtype, args[0].device.type):
        loss = sum(output.float().square().mean() for output in outputs_of(model(*args)))
    loss.backward()


def simulated_peak(workload, prepare, dtype=torch.float16):
    """The peak bytes of a forward and backward pass at full size. Use inside `cuda_rules`."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, args = workload()
        model = prepare(model)
        with Meter() as meter:
            train_step(model, args, dtype)
    return meter.peak


def wake(model):
    """Give random values to weights that start as zeros or ones, which would hide any error."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.min() == weight.max():
                spread = weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.1
                weight.add_(torch.randn_like(weight), alpha=spread)
    return model


@contextlib.contextmanager
def without_onednn():
    """On CPUs with AVX512-BF16, oneDNN's weight gradient of a 2 x 2 x 2 volume is garbage."""
    enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = enabled


def results(model, args, dtype):
    """All outputs, and all gradients of a fixed random projection of them, as two vectors."""
    model.zero_grad()
    torch.manual_seed(1)
    with autocast(dtype, args[0].device.type):
        outputs = outputs_of(model(*args))
    flat = torch.cat([output.float().flatten() for output in outputs])
    direction = torch.randn(flat.shape, generator=torch.Generator().manual_seed(2))
    with without_onednn():
        flat.backward(direction.to(flat.device) / 16)
    gradients = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    return flat.detach(), torch.cat(gradients).float()


def distance(value, reference):
    value, reference = value.detach().double(), reference.detach().double()
    return float((value - reference).norm() / reference.norm())


def errors(model, args, dtype, prepare=lambda model: model):
    """The relative error of outputs and of gradients, against the model as it is in float32."""
    reference = results(model, args, torch.float32)
    measured = results(prepare(copy.deepcopy(model)), args, dtype)
    return [distance(*pair) for pair in zip(measured, reference, strict=True)]
