"""Tell each of the model's modules the version of the module that its values were saved from.

torch's modules migrate old values by that number, and take one that is absent for the oldest.
"""

from collections.abc import Mapping
from typing import Any

from modelkit._checkpoint.match.names import Matcher
from modelkit._checkpoint.match.rename import Parts, parts_of
from modelkit._modules.wrappers import wrapped_names
from modelkit._torch.modules import stored_metadata


def versions(
    source: Mapping[Any, Any], matcher: Matcher, loads: Mapping[str, str], model: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The source's metadata by the model's bare paths, or None if the source has none."""
    stored = stored_metadata(source)
    if stored is None:
        return None
    wrappers = wrapped_names()
    # A wrapper and its model have the same bare path. The model is listed later, so its version
    # replaces the wrapper's.
    by_saved_path = {_as_in_keys(parts_of(path), wrappers): entry for path, entry in stored.items()}
    paths = [(*matcher.bare_path(path), entry) for path, entry in stored.items()]
    found = {path: entry for path, _, entry in sorted(paths, key=lambda row: row[1])}
    # A rule may rename a single key or a child and not the module's path. Then the module's new
    # path is read from where its keys went.
    for name, key in loads.items():
        ours, theirs = parts_of(name)[:-1], _as_in_keys(parts_of(key)[:-1], wrappers)
        if key not in source or theirs not in by_saved_path:
            continue
        if matcher.bare_path(".".join(theirs))[0] != ".".join(ours):
            found[".".join(ours)] = by_saved_path[theirs]
        while ours and (theirs := _without_last_wrappers(theirs, wrappers)):
            ours, theirs = ours[:-1], theirs[:-1]
            if theirs in by_saved_path:
                found.setdefault(".".join(ours), by_saved_path[theirs])
    # A module that the source's model did not have has nothing to migrate.
    return {**(stored_metadata(model) or {}), **found}


def _as_in_keys(path: Parts, wrappers: set[str]) -> Parts:
    """Spell a module's path as it appears in the keys of a state dict.

    The names that torch's checkpoint wrappers and FSDP add are in the metadata's paths, but not in
    the keys, so they are removed.
    """
    return tuple(part for part in path if not (part in wrappers and part.startswith("_")))


def _without_last_wrappers(path: Parts, wrappers: set[str]) -> Parts:
    while path and path[-1] in wrappers:
        path = path[:-1]
    return path
