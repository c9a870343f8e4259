"""Load a checkpoint whole, or not at all: read it, rename its keys, check them, and copy."""

import contextlib
import os
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from modelkit._checkpoint.apply.sharded import Ranks
from modelkit._checkpoint.apply.write import write
from modelkit._checkpoint.match.layouts import transformers
from modelkit._checkpoint.match.layouts.conversion import Converter
from modelkit._checkpoint.match.model import LoadOptions
from modelkit._checkpoint.match.rename import Rules
from modelkit._checkpoint.memory import is_meta
from modelkit._checkpoint.plan.choose import choose
from modelkit._checkpoint.plan.explain import refusal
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

    If a key does not fit, nothing is loaded. Floats may be rounded but may not overflow, and
    integers must stay exact. The one exception is an attention mask, whose large negative fill may
    become minus infinity. A buffer counts as a mask if it has `mask` in its name, if all its
    overflowing values are one number of -1e9 or less, or if the model's is infinite there already.

    Args:
        module: The model. It may be wrapped at any depth, on the meta device, sharded by FSDP or
            changed by PEFT.
        source: A mapping, or the path of a file, an index of shards or a folder. It may have been
            saved from a wrapped model, and is not changed. No code from a file is run. A folder
            must hold just one checkpoint, at any depth, unless its config shows that transformers,
            diffusers, timm or PEFT saved it. Then the file is the one that they would load.
        rename: Old names and new ones. A name is a prefix, or has `*` for any number of parts.
            Every rule reads the source's names, so `{"a": "b", "b": "a"}` swaps. A key gets the
            longest prefix rule that matches, and each `*` rule for its other parts. Every rule
            must match some key.
        strict: If False, keys that do not fit are skipped and reported, as long as something is
            left to load.
        select: The entry of a training checkpoint, the prefix of a sub-network, or both, as in
            `"state_dict.ema"` or `"models.0"`. `""` is the top level. The prefix is removed before
            `rename` and `ignore` apply. By default the entry with most of the model's keys is
            taken, and it is an error if another has at least half as many. If the checkpoint has a
            state dict for each child of the model, those count as one entry.
        ignore: Names, globs and module classes whose keys are left alone, in the model and in the
            source. A name that exists both before and after `rename` means the one after. A tied
            weight needs only one of its names in the source, but must be ignored under all.

    Returns:
        The keys that were not loaded.

    Raises:
        CheckpointError: The source cannot be read, is corrupted or ambiguous, changes during the
            load, or does not fit. The model is as it was, unless the message begins by saying that
            it has a mix of old and new values.
        FileNotFoundError: `source` is a path that does not exist.
        ValueError: A pattern in `ignore` matches nothing, or a rule in `rename` cannot be read.

    Warns:
        UserWarning: A pretrained folder has two values for weights that a transformers model ties.
            As in `from_pretrained`, they become two parameters.

    Note:
        - If the model's own loading code raises on keys that do not fit, a load with `strict=False`
          puts the model back and runs that code a second time without them.
        - Putting a model back covers its modules, their tensors, their extra state and the objects
          that they hold directly. It does not undo what a hook does outside the model.
        - Under diffusers' block-level disk offload, pass the whole model. Under DeepSpeed in half
          precision, pass the engine. A submodule alone does not show that its weights are kept
          elsewhere.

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
    patterns = read_patterns("ignore", ignore, '("head", "*.lora_A")')
    if not (select is None or isinstance(select, str)):
        raise TypeError(
            f"select must be a string, but got {type(select).__name__}. Join its parts with dots, "
            'as in select="state_dict.ema".'
        )
    options = LoadOptions(Rules(rename), strict, select, patterns, converter)
    ranks = Ranks(module)
    with contextlib.ExitStack() as open_files:
        with ranks.together():
            state = take_state(module, loading=True)

            # 1. Read. A model on the meta device suggests that there is no memory for a second copy
            # of the weights, so the tensors then stay in the file until they are needed.
            defer = any(map(is_meta, state.values.values()))
            source = Source(given, open_files, transformers.extra_files(state.root), defer=defer)

            # 2. Rename the keys of each state dict in the source, and take the one that fits.
            target = Target(state, source, options)
            plan = choose(target)

            # 3. Check.
            target.check_ignore(plan.renamed.source_names())
            plan.check_values()
            if plan.is_refused:
                source.check_files_unchanged()
                raise refusal(plan)
            for message in sorted(plan.renamed.conversion.warnings):
                warnings.warn(message, stacklevel=3)
        if any(loads != plan.loads for loads in ranks.gather(plan.loads)):
            raise CheckpointError(
                f"The ranks would load different keys into {target.name}, so nothing was loaded. "
                "Pass the same source and options on every rank."
            )

        # 4. Copy.
        return write(plan, ranks)
