"""Load a checkpoint whole, or not at all."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from modelkit._checkpoint.apply.meta import MetaTensors, is_meta
from modelkit._checkpoint.apply.sharded import Ranks
from modelkit._checkpoint.apply.write import apply
from modelkit._checkpoint.match.layouts.conversion import Converter
from modelkit._checkpoint.match.rename import Rules
from modelkit._checkpoint.plan.choose import choose
from modelkit._checkpoint.plan.explain import explain, unused_rules
from modelkit._checkpoint.plan.target import Target
from modelkit._checkpoint.read.source import Source
from modelkit._checkpoint.report import CheckpointError, LoadReport
from modelkit._checkpoint.save import take_state
from modelkit._modules.patterns import Patterns, read_patterns
from modelkit._modules.wrappers import check_module


def load_state_dict(
    module: nn.Module,
    source: Mapping[str, Any] | str | os.PathLike[str],
    *,
    rename: Mapping[str, str] | None = None,
    strict: bool = True,
    select: str | None = None,
    ignore: Patterns = (),
) -> LoadReport:
    """Load weights from a state dict, a training checkpoint, a file or a folder.

    Every key is checked first. If one does not fit, nothing is loaded.

    Args:
        module: The model. It may be wrapped at any depth, on the meta device, sharded by FSDP2 or
            changed by PEFT.
        source: A mapping, or the path of a file, an index of shards or a folder. It may have been
            saved from a wrapped model, and is not changed. No code from a file is run.
        rename: Old names and new ones. A name is a prefix, or has `*` for any number of parts.
        strict: If False, keys that do not fit are skipped and reported, as long as something is
            left to load.
        select: The entry of a training checkpoint, the prefix of a sub-network, or both, as in
            `"state_dict.ema"`. By default the one entry that fits is found.
        ignore: Names, globs and module classes whose keys are left alone on both sides.

    Returns:
        The keys that were not loaded.

    Raises:
        CheckpointError: The source cannot be read, is ambiguous or does not fit. The model is as
            it was.
        ValueError: A pattern in `ignore` matches nothing, or a rule in `rename` cannot be read.

    Warns:
        UserWarning: A rule in `rename` matches no key.

    Examples:
        >>> old = nn.DataParallel(nn.ModuleDict({"fc": nn.Linear(2, 2), "head": nn.Linear(2, 9)}))
        >>> new = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 3)})
        >>> saved = {"epoch": 3, "model": old.state_dict(), "ema": old.state_dict()}
        >>> report = load_state_dict(new, saved, select="ema", rename={"fc": "body"}, ignore="head")
        >>> report.ignored_keys
        ['head.weight', 'head.bias']
    """
    return load(module, source, rename, strict, select, ignore)


def load(
    module: nn.Module,
    given: object,
    rename: object,
    strict: bool,
    select: object,
    ignore: Patterns,
    converter: Converter | None = None,
) -> LoadReport:
    """`load_state_dict`, with an adapter's conversion from other layouts."""
    check_module(module)
    rules = Rules(rename)
    patterns = read_patterns("ignore", ignore, '("head", "*.lora_A")')
    if not (select is None or isinstance(select, str)):
        raise TypeError(
            f"select must be a string, but got {type(select).__name__}. Join its parts with dots, "
            'as in select="state_dict.ema".'
        )
    ranks = Ranks(module)
    with ranks.together():
        state = take_state(module, loading=True)
        source = Source(given)
        target = Target(state, patterns, converter, source.folder)
        entry, plan = choose(source, target, rules, select, strict)
        target.check_ignore([*plan.matcher.bare.values(), *plan.names.values()])
        # Whoever builds a model on the meta device is short of memory, so read the files piece by
        # piece, though that is slower.
        is_frugal = any(map(is_meta, state.values.values()))
        stream = source.stream if is_frugal else lambda values: values.items()
        plan.check_values(stream)
        report = plan.report()
        is_futile = not plan.loads and (source.content or state.values)
        has_faults = plan.unexpected or not plan.is_whole
        if (strict and has_faults) or is_futile or plan.conversion.is_refused:
            raise CheckpointError(
                f"{entry.label(source.label)} does not fit {target.name}, so nothing was loaded.\n"
                f"{explain(entry, plan, source.path)}",
                report,
            )
        meta = MetaTensors(plan)
        for message in unused_rules(plan):
            warnings.warn(message, stacklevel=3)
    if any(loads != plan.loads for loads in ranks.gather(plan.loads)):
        raise CheckpointError(
            f"The ranks would load different keys into {target.name}, so nothing was loaded. Pass "
            "the same source and options on every rank."
        )
    dropped = apply(plan, meta, stream, ranks, strict)
    meta.tie()
    return dataclasses.replace(report, missing_keys=[*report.missing_keys, *dropped])
