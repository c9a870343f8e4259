"""The keys that torch's own layers had in earlier versions."""

from modelkit._checkpoint.match.layouts.conversion import Conversion, Layout

# The suffixes that torch.nn.utils.weight_norm saved -> the names that its successor uses.
_WEIGHT_NORM = {"_g": "original0", "_v": "original1"}


def convert(layout: Layout, result: Conversion) -> None:
    """The layer has a hook for this too, but under FSDP2 a hook's keys would not be sharded."""
    for key in layout.source:
        if key[-2:] in _WEIGHT_NORM and key not in layout.model:
            path, dot, weight = key[:-2].rpartition(".")
            name = f"{path}{dot}parametrizations.{weight}.{_WEIGHT_NORM[key[-2:]]}"
            if name in layout.model:
                result.moved.setdefault(key, name)
