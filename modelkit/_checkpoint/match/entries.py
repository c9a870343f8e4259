"""The state dicts inside a training checkpoint, and the ones that `select` names."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from modelkit._checkpoint.bare import is_extra_state
from modelkit._checkpoint.match.names import SourceKeys
from modelkit._checkpoint.match.rename import Parts, match_at, parts_of
from modelkit._checkpoint.memory import Deferred
from modelkit._checkpoint.read.stand_ins import stands_for
from modelkit._modules.classes import is_a
from modelkit._torch.modules import set_metadata, stored_metadata


class Entry(NamedTuple):
    """One state dict in a checkpoint, or the part of it under a prefix."""

    values: Mapping[Any, Any]
    path: tuple[Any, ...] = ()
    """The keys that lead from the checkpoint to the mapping."""
    prefix: Parts = ()
    """What was cut from the front of that mapping's keys."""

    def label(self, source: str) -> str:
        mapping = source + "".join(f"[{key!r}]" for key in self.path)
        return f"{'.'.join(self.prefix)} in {mapping}" if self.prefix else mapping

    def selector(self) -> str:
        """The value of `select` that names it."""
        return ".".join(map(str, (*self.path, *self.prefix)))


def is_tensor(value: object) -> bool:
    return isinstance(value, (Tensor, Deferred)) and stands_for(value) is None


def entries(content: Mapping[Any, Any], path: tuple[Any, ...] = ()) -> Iterator[Entry]:
    """`content`, and each mapping under a name in it that holds weights itself."""
    yield Entry(content, path)
    stack = [(iter(content.items()), path, content)]
    ancestors = {id(content)}
    while stack:
        items, path, _ = stack[-1]
        for key, value in items:
            # An optimiser's state has a mapping for each parameter, by number.
            is_named = isinstance(key, str) and not is_extra_state(key)
            if is_named and _may_hold_tensors(value) and id(value) not in ancestors:
                if any(is_tensor(item) or is_extra_state(name) for name, item in value.items()):
                    yield Entry(value, (*path, key))
                ancestors.add(id(value))
                stack.append((iter(value.items()), (*path, key), value))
                break
        else:
            ancestors.remove(id(stack.pop()[2]))


def joined(entry: Entry, children: Collection[str]) -> Entry | None:
    """One state dict for a model with these children, if `entry` has one under each one's name."""
    parts = {child: entry.values.get(child) for child in children}
    if len(parts) < 2 or not all(map(_may_hold_tensors, parts.values())):
        return None
    values: dict[str, Any] = OrderedDict()
    metadata: dict[str, Any] = {}
    part: Any
    for child, part in parts.items():
        values.update((f"{child}.{key}", value) for key, value in part.items())
        for path, version in (stored_metadata(part) or {}).items():
            metadata[f"{child}.{path}".rstrip(".")] = version
    if metadata:
        set_metadata(values, metadata)
    return Entry(values, entry.path)


def _may_hold_tensors(value: object) -> bool:
    # Reading a config's values would resolve them, which can raise or call the user's resolvers.
    return isinstance(value, Mapping) and not is_a(value, "omegaconf")


def selected(content: Mapping[Any, Any], select: str) -> list[Entry]:
    """What `select` names: a path of keys, a prefix, or a path and then a prefix."""
    parts = parts_of(select.strip("."))
    found = list(_follow(content, parts, ()))
    # A prefix alone is enough, wherever the weights are.
    inner = [] if found else [sub_network(entry, parts) for entry in entries(content)]
    return found or [entry for entry in inner if entry.values]


def _follow(value: Any, parts: Parts, path: tuple[Any, ...]) -> Iterator[Entry]:
    if _may_hold_tensors(value):
        entry = Entry(value, path)
        if not parts or (entry := sub_network(entry, parts)).values:
            yield entry
        items = value.items()
    else:
        items = enumerate(value) if isinstance(value, (list, tuple)) else ()
    for key, item in items if parts else ():
        # A key may hold dots itself.
        name = parts_of(str(key))
        if name and parts[: len(name)] == name:
            yield from _follow(item, parts[len(name) :], (*path, key))


def sub_network(entry: Entry, prefix: Parts) -> Entry:
    """The keys under `prefix`, without it. The prefix may leave wrappers' names out."""
    keys = SourceKeys(key for key in entry.values if isinstance(key, str))

    def cut(names: Mapping[Any, Any], *, keeps_root: bool) -> Iterator[tuple[str, Any]]:
        for name, value in names.items():
            parts = parts_of(name) if isinstance(name, str) else ()
            span = match_at(parts, keys.wrappers_in(parts), 0, prefix)
            if span is not None and (keeps_root or parts[span[1] :]):
                yield ".".join(parts[span[1] :]), value

    kept = list(cut(entry.values, keeps_root=False))
    values = OrderedDict(kept)
    if len(values) < len(kept):
        # Two keys became one, as module.net.weight and net.weight do, so the prefix does not name a
        # single network.
        values.clear()
    if (metadata := stored_metadata(entry.values)) is not None:
        set_metadata(values, dict(cut(metadata, keeps_root=True)))
    return Entry(values, entry.path, (*entry.prefix, *prefix))
