"""Match a checkpoint's keys to a model's: apply `rename`, and drop what wrappers added.

A checkpoint does not say which parts of its keys came from wrappers: `module` may be
DataParallel's, or a real child. That is decided for all keys under a prefix at once. Key by key, a
wrapped model's `module.weight` would be taken for that of a child called `module`.
"""

from collections.abc import Collection, Iterable

from modelkit._checkpoint.match.rename import Parts, Rules, parts_of
from modelkit._modules.wrappers import wrapped_names

Tree = dict[str, "Tree"]

# Marks the end of a key. No part of a name can hold a dot.
_END = "."


def name_tree(keys: Iterable[Parts]) -> Tree:
    root: Tree = {}
    for parts in keys:
        node = root
        for part in parts:
            node = node.setdefault(part, {})
    return root


def _is_only_child(node: Tree) -> bool:
    # torch's AveragedModel keeps a counter beside the model.
    return len(node) - ("n_averaged" in node) == 1


class ModelKeys:
    def __init__(self, keys: Iterable[str]) -> None:
        names = [parts_of(key) for key in keys]
        self.tree = name_tree((*parts, _END) for parts in names)
        self.wrapper_like = {part for parts in names for part in parts} & wrapped_names()
        """The names that wrappers use, and that the model has for children of its own."""


class SourceKeys:
    """Tells which parts of a checkpoint's keys came from wrappers.

    A name such as `module` usually counts as a wrapper's only if it has no siblings. Those in
    `unused_by_model` count even with siblings, since the model has no child of that name.
    """

    def __init__(self, keys: Iterable[str], unused_by_model: Collection[str] = ()) -> None:
        self._tree = name_tree(map(parts_of, keys))
        self._wrappers, self._unused_by_model = wrapped_names(), unused_by_model

    def wrappers_in(self, parts: Parts) -> list[bool]:
        """For each part of a key or of a module's path, whether it may come from a wrapper."""
        flags, node = [], self._tree
        for part in parts:
            is_wrapper = part in self._wrappers and (
                part.startswith("_")
                or (
                    bool(node.get(part)) and (_is_only_child(node) or part in self._unused_by_model)
                )
            )
            flags.append(is_wrapper)
            node = node.get(part, node if is_wrapper else {})
        return flags

    def unwrapped(self, key: str) -> Parts:
        """The key as a user would name it in `rename` or `select`."""
        parts = parts_of(key)
        return tuple(p for p, skip in zip(parts, self.wrappers_in(parts), strict=True) if not skip)


class Matcher:
    def __init__(self, source: Iterable[object], model: ModelKeys, rules: Rules) -> None:
        keys = [key for key in source if isinstance(key, str)]
        self._wrappers, self._rules = wrapped_names(), rules
        self.keys = SourceKeys(keys, self._wrappers - model.wrapper_like - rules.names)
        self.matched_rules: set[str] = set()
        renamed = {}
        for key in keys:
            renamed[key], matched = self._rename(key)
            self.matched_rules |= matched
        tree = name_tree((*parts, _END) for parts in renamed.values())
        _, self._dropped = self._align(tree, model.tree, ())
        self.bare = {key: self._drop_wrappers(parts) for key, parts in renamed.items()}
        """What the model would call each of the source's keys."""

    def bare_path(self, path: str) -> tuple[str, bool]:
        """The model's name for one of the source's modules, and whether a `rename` rule matched."""
        parts, matched = self._rename(path)
        return self._drop_wrappers(parts), bool(matched)

    def _rename(self, name: str) -> tuple[Parts, set[str]]:
        parts = parts_of(name)
        if not self._rules.given:
            return parts, set()
        return self._rules.apply(parts, self.keys.wrappers_in(parts))

    def _drop_wrappers(self, parts: Parts) -> str:
        if self._wrappers.isdisjoint(parts):
            return ".".join(parts)
        kept: Parts = ()
        prefix: Parts = ()
        for part in parts:
            # A name such as _fsdp_wrapped_module occurs in the paths of a state dict's metadata but
            # in none of its keys, so _align has not judged it. It is always a wrapper's.
            is_dropped = self._dropped.get((*prefix, part))
            if is_dropped is None and part in self._wrappers and part.startswith("_"):
                continue
            prefix = (*prefix, part)
            if not is_dropped:
                kept = (*kept, part)
        return ".".join(kept)

    def _align(
        self, source: Tree, model: Tree, prefix: Parts
    ) -> tuple[set[int], dict[Parts, bool]]:
        """Choose which wrapper-like names to drop, so that the most keys of the model match.

        Returns the matched keys, as the ids of their nodes in `model`, and for each prefix of the
        source whether its last part is dropped.
        """
        matched = {id(model)} if _END in source and _END in model else set()
        dropped: dict[Parts, bool] = {}
        for part, below in source.items():
            here = (*prefix, part)
            options = []
            if part in model and part != _END:
                options.append((*self._align(below, model[part], here), False))
            # Also try dropping a wrapper-like name, unless it has siblings and the model has a
            # child of that name. A tensor that is itself called `module` is never dropped.
            if part in self._wrappers and (not options or _is_only_child(source)):
                inner = {name: node for name, node in below.items() if name != _END}
                options.append((*self._align(inner, model, here), _END not in below))
            if options:
                keys, inside, is_dropped = max(options, key=lambda option: len(option[0]))
                matched |= keys
                dropped.update(inside)
                dropped[here] = is_dropped
        return matched, dropped
