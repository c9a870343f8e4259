"""Hand out a checkpoint's values with little of its files in memory at any time.

The pages of a mapped file count as the process's memory until the whole mapping goes. So the values
come in batches, each from a mapping of its own that is dropped afterwards.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from modelkit._checkpoint.memory import is_dense, tensors_in
from modelkit._checkpoint.read.files import File

# The share of a file's weights in one batch, and the bytes below which a batch is not worth the
# time that it takes to read a file's pickle or header again.
_ORDINARY, _FRUGAL = (1 / 2, 2**27), (1 / 16, 2**23)


@dataclass(frozen=True)
class Derived:
    """A value that is computed from stored ones only when it is needed, such as stacked experts."""

    blank: Tensor
    """A tensor of its shape and dtype, on the meta device."""
    inputs: dict[str, Tensor]
    """By the source's keys."""
    compute: Callable[[Iterable[Tensor]], Tensor]


def computed(value: Any) -> Any:
    return value.compute(value.inputs.values()) if isinstance(value, Derived) else value


def stream(
    files: list[File], values: Mapping[str, Any], *, is_frugal: bool
) -> Iterator[tuple[str, Any]]:
    """`values.items()` in any order.

    All files are opened before this returns. So nothing fails if one is replaced or deleted later.
    """
    sizes = {name: sum(t.nbytes for t in _inputs(value)) for name, value in values.items()}
    share, least = _FRUGAL if is_frugal else _ORDINARY
    if not files or (len(files) == 1 and sum(sizes.values()) <= least):
        return _drain(deque(values.items()))
    places = {
        id(tensor): (number, position)
        for number, file in enumerate(files)
        if file.is_mapped
        for position, tensor in enumerate(tensors_in(file.content))
    }
    by_file: dict[int | None, list[str]] = defaultdict(list)
    # The largest tensors come first, while a model on the meta device has little memory yet.
    for name in sorted(values, key=lambda name: -sizes[name]):
        numbers = (places[id(t)][0] for t in _inputs(values[name]) if id(t) in places)
        by_file[next(numbers, None)].append(name)
    items: deque[tuple[str, Any]] = deque()
    for names in by_file.values():
        limit = max(sum(sizes[name] for name in names) * share, least)
        for batch in _batches(names, sizes, limit):
            items += _mapped_again({name: values[name] for name in batch}, files, places)
    return _drain(items)


def _inputs(value: Any) -> Iterable[Tensor]:
    if isinstance(value, Derived):
        return value.inputs.values()
    return [value] if is_dense(value) else []


def _batches(names: list[str], sizes: Mapping[str, int], limit: float) -> list[list[str]]:
    batches: list[list[str]] = []
    room = 0.0
    for name in names:
        if room <= 0:
            batches.append([])
            room = limit
        batches[-1].append(name)
        room -= sizes[name]
    return batches


def _mapped_again(
    values: Mapping[str, Any], files: list[File], places: Mapping[int, tuple[int, int]]
) -> Iterator[tuple[str, Any]]:
    """`places` has, by a tensor's id, the number of its file and its position in that."""
    opened: dict[int, list[Tensor]] = {}

    def again(tensor: Any) -> Any:
        if id(tensor) not in places:
            return tensor
        number, position = places[id(tensor)]
        if number not in opened:
            opened[number] = list(tensors_in(files[number].read_again()))
        return opened[number][position]

    for name, value in values.items():
        if isinstance(value, Derived):
            yield name, replace(value, inputs={k: again(v) for k, v in value.inputs.items()})
        else:
            yield name, again(value)


def _drain(items: deque[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Lets go of each item as it is handed out."""
    while items:
        name, value = items.popleft()
        yield name, computed(value)
