"""The keys that torch's own layers had in earlier versions."""

from modelkit._checkpoint.match.layouts.conversion import Conversion, ModelAndSource

# The suffixes that torch.nn.utils.weight_norm saved -> the names that its successor uses.
_WEIGHT_NORM = {"_g": "original0", "_v": "original1"}


def convert(sides: ModelAndSource, result: Conversion) -> None:
    """Rename the old `weight_norm`'s `_g` and `_v` keys to those of its parametrization.

    The layer has a load hook that does the same. That runs too late: the keys must already match
    when one of the checkpoint's state dicts is chosen.
    """
    for key in sides.source:
        if key[-2:] in _WEIGHT_NORM and key not in sides.model:
            path, dot, weight = key[:-2].rpartition(".")
            name = f"{path}{dot}parametrizations.{weight}.{_WEIGHT_NORM[key[-2:]]}"
            if name in sides.model:
                result.moved.setdefault(key, name)
