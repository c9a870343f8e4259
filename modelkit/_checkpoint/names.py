"""Match a source's keys to a model's: apply `rename`, and drop what wrappers added.

A source does not say which of its name parts came from wrappers, and `module` may be either. That
is decided for all keys under a prefix at once: key by key, a wrapped model's `module.weight` would
be taken for that of a child called `module`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from modelkit._modules.wrappers import wrapped_names

Parts = tuple[str, ...]
Tree = dict[str, "Tree"]


def split(key: str) -> Parts:
    return tuple(key.split(".")) if key else ()


def read_rename(rename: object) -> dict[Parts, Parts]:
    if rename is None:
        return {}
    if not isinstance(rename, Mapping) or not all(
        isinstance(prefix, str) for pair in rename.items() for prefix in pair
    ):
        raise TypeError(
            f"rename must map old key prefixes to new ones, as strings, but got {rename!r}. "
            'Pass for example {"backbone": "encoder"}.'
        )
    return {split(old.strip(".")): split(new.strip(".")) for old, new in rename.items()}


class Matcher:
    def __init__(self, source: Iterable[str], model: Iterable[str], rename: dict[Parts, Parts]):
        keys = [split(key) for key in source]
        self._wrappers = wrapped_names()
        self._source = _tree(keys)
        # The longest prefix wins.
        self._rename = sorted(rename.items(), key=lambda rule: -len(rule[0]))
        renamed = _tree((*self._renamed(key), _END) for key in keys)
        _, self._dropped = self._align(renamed, _tree((*split(key), _END) for key in model), ())

    def bare(self, key: str) -> str:
        """What the model would call one of the source's keys or module paths."""
        kept: Parts = ()
        prefix: Parts = ()
        for part in self._renamed(split(key)):
            # torch's checkpoint wrappers and FSDP name themselves in module paths, but in no key.
            verdict = self._dropped.get((*prefix, part))
            if verdict is None and part in self._wrappers and part.startswith("_"):
                continue
            prefix = (*prefix, part)
            if not verdict:
                kept = (*kept, part)
        return ".".join(kept)

    def unwrapped(self, key: str) -> Parts:
        """The key as `rename` sees it: without the parts that may come from a wrapper."""
        parts = split(key)
        optional = self._optional(parts)
        return tuple(part for part, skip in zip(parts, optional, strict=True) if not skip)

    def _optional(self, parts: Parts) -> list[bool]:
        flags, node = [], self._source
        for part in parts:
            is_alone = list(node) == [part] and bool(node[part])
            flags.append(part in self._wrappers and (is_alone or part.startswith("_")))
            node = node.get(part, node if flags[-1] else {})
        return flags

    def _renamed(self, parts: Parts) -> Parts:
        optional = self._optional(parts) if self._rename else []
        for old, new in self._rename:
            start = end = matched = 0
            while matched < len(old) and end < len(parts):
                if parts[end] == old[matched]:
                    matched += 1
                elif not optional[end]:
                    break
                elif matched == 0:
                    start += 1
                end += 1
            if matched == len(old):
                return (*parts[:start], *new, *parts[end:])
        return parts

    def _align(
        self, source: Tree, model: Tree, prefix: Parts
    ) -> tuple[set[int], dict[Parts, bool]]:
        """The most keys of the model that can be met, and whether each prefix ends in a wrapper."""
        met = {id(model)} if _END in source and _END in model else set()
        dropped: dict[Parts, bool] = {}
        for part, below in source.items():
            here = (*prefix, part)
            options = []
            if part in model and part != _END:
                options.append((*self._align(below, model[part], here), False))
            # A wrapper has no siblings, unless the model has no child by its name to compete.
            if part in self._wrappers and (not options or len(source) == 1):
                inner = {name: node for name, node in below.items() if name != _END}
                options.append((*self._align(inner, model, here), _END not in below))
            if options:
                keys, inside, is_dropped = max(options, key=lambda option: len(option[0]))
                met |= keys
                dropped.update(inside)
                dropped[here] = is_dropped
        return met, dropped


# Marks the end of a key. No part of a name can hold a dot.
_END = "."


def _tree(keys: Iterable[Parts]) -> Tree:
    root: Tree = {}
    for parts in keys:
        node = root
        for part in parts:
            node = node.setdefault(part, {})
    return root


def likely_renames(
    unexpected: Mapping[Parts, object], missing: Mapping[Parts, object]
) -> list[tuple[Parts, Parts]]:
    """Prefix pairs that turn unexpected keys into missing ones of the same shape, best first."""
    prefixes: dict[tuple[Parts, object], list[Parts]] = defaultdict(list)
    for parts, shape in missing.items():
        for cut in range(len(parts)):
            prefixes[parts[cut:], shape].append(parts[:cut])
    votes: dict[tuple[Parts, Parts], int] = defaultdict(int)
    for parts, shape in unexpected.items():
        # Only the longest shared ending counts, and only a few of the places that have it.
        for cut in range(len(parts)):
            if (parts[cut:], shape) in prefixes:
                for new in prefixes[parts[cut:], shape][:8]:
                    votes[parts[:cut], new] += 1
                break
    return sorted(votes, key=lambda pair: -votes[pair])
