"""Load checkpoints whose layout is that of MONAI Generative, of an older MONAI, or of a fork."""

import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from modelkit._checkpoint.internal import LoadReport, convert_monai, load
from modelkit._modules.patterns import Patterns


def load_state_dict(
    module: nn.Module,
    source: Mapping[str, Any] | str | os.PathLike[str],
    *,
    rename: Mapping[str, str] | None = None,
    strict: bool = True,
    select: str | None = None,
    ignore: Patterns = (),
) -> LoadReport:
    """`modelkit.load_state_dict`, which also reads MONAI Generative's and older MONAI's layouts.

    These keys are converted:

    - MONAI Generative stored `proj_attn` but never applied it, so `out_proj` becomes the identity.
    - In its transformer, `norm2` becomes `norm_cross_attn`, and `norm3` becomes `norm2`.
    - Its transposed convolution has no counterpart in MONAI, and is refused.
    - MONAI 1.4 stored `cross_attn` and `out_proj` even where it did not use them. A ViT's
      `cross_attn` is dropped. The others may have been trained, so they get an error that says how
      to drop them.

    Args:
        module: The model, wrapped or not.
        source: A mapping, or the path of a file, an index of shards or a folder.
        rename: Old names and new ones. They apply before an old layout is converted.
        strict: If False, keys that do not fit are skipped and reported.
        select: The entry of a training checkpoint, the prefix of a sub-network, or both.
        ignore: Names, globs and module classes whose keys are left alone on both sides.

    Returns:
        The keys that were not loaded.

    Raises:
        CheckpointError: The source cannot be read, is ambiguous or does not fit. The model is as
            it was, unless the message begins by saying otherwise.

    Examples:
        >>> import torch
        >>> model = nn.ModuleDict({"out_norm": nn.GroupNorm(1, 1)})
        >>> _ = load_state_dict(model, {"out.0.weight": torch.ones(1), "out.0.bias": torch.ones(1)})
        >>> model.out_norm.bias.item()
        1.0
    """
    return load(module, source, rename, strict, select, ignore, convert_monai)
