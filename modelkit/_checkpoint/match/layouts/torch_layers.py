"""What torch's own layers do to a state dict as they load it."""

from modelkit._checkpoint.match.layouts.conversion import Conversion, Layout
from modelkit._modules.classes import is_a
from modelkit._modules.iterators import named_modules
from modelkit._torch.modules import buffer_slots

# The suffixes that torch.nn.utils.weight_norm saved -> the names that its successor uses.
_WEIGHT_NORM = {"_g": "original0", "_v": "original1"}


def convert(layout: Layout, result: Conversion) -> None:
    _old_weight_norm(layout, result)
    _observers(layout, result)


def _old_weight_norm(layout: Layout, result: Conversion) -> None:
    for key in layout.source:
        if key[-2:] in _WEIGHT_NORM and key not in layout.model:
            path, dot, weight = key[:-2].rpartition(".")
            name = f"{path}{dot}parametrizations.{weight}.{_WEIGHT_NORM[key[-2:]]}"
            if name in layout.model:
                result.moved.setdefault(key, name)


def _observers(layout: Layout, result: Conversion) -> None:
    """In quantisation-aware training, a range for each channel is empty until the first run."""
    if any(key.endswith("min_val") for key in layout.source):
        for path, module in named_modules(layout.root, remove_duplicate=False, unwrap=True):
            if is_a(module, "torch.ao.quantization", "ObserverBase", "FakeQuantizeBase"):
                result.resized.update(f"{path}.{name}".lstrip(".") for name in buffer_slots(module))
