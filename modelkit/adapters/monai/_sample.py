"""One sample's results, in which the field `logits` of the output "pred" is also "pred.logits".

MONAI's dictionary transforms copy a sample into a plain dict, and replace values in that copy. An
engine then assigns every key of the copy back to the sample, whether it has changed or not.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from modelkit._output.base import ModelOutput
from modelkit._stored import by_id
from modelkit._tensors.equality import same_value


def with_field_keys(sample: Any) -> Any:
    """Make a `Sample` of a plain dict that holds an output. Anything else is returned as it is."""
    if type(sample) is not dict:
        return sample
    # An output with no batch dimension is one object for all samples, and each may write to it.
    outputs = _copy_outputs(sample.items())
    for key, output in outputs.items():
        for name, value in output.items():
            if not same_value(sample.get(f"{key}.{name}", value), value):
                raise ValueError(
                    f"The batch has a key '{key}.{name}' that differs from the field {name} of "
                    f"its {key!r}. Rename that key, or remove one of the two."
                )
    return Sample(sample | outputs) if outputs else sample


def _copy_outputs(items: Iterable[tuple[Any, Any]]) -> dict[str, ModelOutput]:
    return {
        key: value.copy()
        for key, value in items
        if isinstance(key, str) and isinstance(value, ModelOutput)
    }


def _owner_and_field(key: object) -> tuple[str, str]:
    owner, _, name = key.rpartition(".") if isinstance(key, str) else ("", "", "")
    return owner, name


class Sample(dict[Any, Any]):
    """A dict with a key for each field of the outputs in it. Writing to that key sets the field."""

    _last_read: Mapping[str, ModelOutput] = {}
    """A copy of each output as it was when the sample was last read, under the output's key."""

    def __init__(self, values: Any = (), /) -> None:
        super().__init__(values)
        self._refresh()

    def _refresh(self) -> None:
        """Bring the fields' keys up to date with the outputs, which may have been changed."""
        outputs = _copy_outputs(super().items())
        for key, output in outputs.items():
            for name in self._last_read.get(key, ()):
                if name not in output:
                    super().pop(f"{key}.{name}", None)
            super().update({f"{key}.{name}": value for name, value in output.items()})
        self._last_read = outputs

    def __setitem__(self, key: Any, value: Any) -> None:
        owner, name = _owner_and_field(key)
        before = self._last_read.get(owner)
        if before is not None and name in before.__dataclass_fields__:
            if value is before.get(name):  # Assigned back unchanged: the output may be newer.
                return
            output: Any = super().get(owner)
            if not same_value(output, before):
                raise ValueError(
                    f"Both {owner!r} and {key!r} were changed, and neither change has seen the "
                    "other. Apply the transforms that name each in a step of their own: in an "
                    "engine, a PostProcessing handler, and in a loop, a call of "
                    "sample.update(transform(sample))."
                )
            output[name] = before[name] = value
        super().__setitem__(key, value)

    def update(self, other: Any = (), /, **values: Any) -> None:
        for key, value in dict(other, **values).items():
            self[key] = value

    def __ior__(self, other: Any, /) -> "Sample":  # type: ignore[misc]
        self.update(other)
        return self

    def __contains__(self, key: object, /) -> bool:
        # An engine asks this between its assignments, so it must not count as reading the sample.
        owner, name = _owner_and_field(key)
        output = super().get(owner)
        if isinstance(output, ModelOutput) and name in output.__dataclass_fields__:
            return name in output
        return super().__contains__(key)

    def __getitem__(self, key: Any, /) -> Any:
        self._refresh()
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None, /) -> Any:
        self._refresh()
        return super().get(key, default)

    def __iter__(self) -> Iterator[Any]:  # Overriding this also makes dict(sample) call keys().
        self._refresh()
        return super().__iter__()

    def keys(self) -> Any:
        self._refresh()
        return super().keys()

    def values(self) -> Any:
        self._refresh()
        return super().values()

    def items(self) -> Any:
        self._refresh()
        return super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        return by_id(Sample), (dict(self),)
