"""Load a checkpoint whole, or not at all."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from modelkit._checkpoint.apply.meta import is_meta
from modelkit._checkpoint.apply.sharded import Ranks
from modelkit._checkpoint.apply.write import Writer
from modelkit._checkpoint.match.layouts import transformers
from modelkit._checkpoint.match.layouts.conversion import Converter
from modelkit._checkpoint.match.rename import Rules
from modelkit._checkpoint.plan.choose import choose
from modelkit._checkpoint.plan.explain import not_judged, refusal, unused_rules
from modelkit._checkpoint.plan.target import Target
from modelkit._checkpoint.read.source import Source
from modelkit._checkpoint.read.stream import stream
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

    If a key does not fit, nothing is loaded. Floats may be rounded but may not overflow, and
    integers must stay exact. Only a mask's fill may become minus infinity: that is a buffer with
    `mask` in its name, with one value of -1e9 or less, or that is already infinite in the model.

    Args:
        module: The model. It may be wrapped at any depth, on the meta device, sharded by FSDP or
            changed by PEFT.
        source: A mapping, or the path of a file, an index of shards or a folder. It may have been
            saved from a wrapped model, and is not changed. No code from a file is run. A folder
            from `save_pretrained` gives the file that `from_pretrained` would take, or a lone
            variant. Any other must have just one weights file, up to three levels down.
        rename: Old names and new ones. A name is a prefix, or has `*` for any number of parts.
            Every rule reads the source's names, so `{"a": "b", "b": "a"}` swaps. A key gets the
            longest prefix rule that matches, and each `*` rule for its other parts.
        strict: If False, keys that do not fit are skipped and reported, as long as something is
            left to load.
        select: The entry of a training checkpoint, the prefix of a sub-network, or both, as in
            `"state_dict.ema"` or `"models.0"`. `""` is the top level. The prefix is removed before
            `rename` and `ignore` apply. By default the entry that fits is found, unless another
            has half as many of the model's keys. A state dict for each child counts as one entry.
        ignore: Names, globs and module classes whose keys are left alone on both sides. A name
            that exists both before and after `rename` means the one after. A tied weight needs
            only one of its names in the source, but must be ignored under all.

    Returns:
        The keys that were not loaded.

    Raises:
        CheckpointError: The source cannot be read, is damaged or ambiguous, or does not fit. The
            model is as it was, unless the message begins by saying that it is mixed.
        ValueError: A pattern in `ignore` matches nothing, or a rule in `rename` cannot be read.

    Warns:
        UserWarning: A rule in `rename` matches no key. A tie that a transformers model declares
            does not hold, or is undone since the folder has two values for it. diffusers would
            remove a child that the source has no weights for.

    Note:
        - If the model's own code raises on the keys that do not fit, a load with `strict=False`
          runs it a second time without them. Under FSDP2 it cannot rename a sharded weight.
        - A rollback covers the modules, their tensors, their extra state and the objects that they
          hold directly. It does not cover what a hook does elsewhere.
        - Pass the whole model under diffusers' block-level disk offload, and the engine under
          DeepSpeed in half precision. These leave no mark on a part, so it cannot be refused.
        - What a PEFT adapter took from the base model, such as `modules_to_save` or DoRA's
          magnitudes, stays as it is when base weights are loaded.
        - While a file is read, a `torch.load` in another thread also gets inert objects in place
          of the classes that this file names.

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
        source = Source(given, transformers.extra_files(state.root))
        target = Target(state, patterns, converter, source)
        entry, plan = choose(source, target, rules, select, strict)
        target.check_ignore(plan.source_names())
        # Whoever builds a model on the meta device is short of memory, so read the files in small
        # batches, though that is slower.
        is_frugal = any(map(is_meta, state.values.values()))
        read = functools.partial(stream, source.files, is_frugal=is_frugal)
        plan.check_values(read)
        refuse = functools.partial(refusal, entry, plan, select)
        pending = plan.open_keys()
        if plan.is_refused(strict, pending):
            raise refuse(*not_judged(pending))
        source.verify(plan.stored_values())
        writer = Writer(plan, pending, read, ranks)
        for message in (*unused_rules(plan), *sorted(plan.conversion.warnings)):
            warnings.warn(message, stacklevel=3)
    if any(loads != plan.loads for loads in ranks.gather(plan.loads)):
        raise CheckpointError(
            f"The ranks would load different keys into {target.name}, so nothing was loaded. Pass "
            "the same source and options on every rank."
        )
    dropped = writer.write(strict, refuse)
    report = plan.report()
    return dataclasses.replace(report, missing_keys=[*report.missing_keys, *dropped])
