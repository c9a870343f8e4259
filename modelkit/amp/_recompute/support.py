"""Whether recompute can work here. Where it cannot, tensors are kept, with a warning."""

import warnings

from modelkit._torch.autograd import missing_for_recompute

DEVICES = ("cpu", "cuda")
"""Where the copy-on-write mark is known to show each write, even one that autograd cannot see."""


def has_private_parts() -> bool:
    if (name := missing_for_recompute()) is not None:
        warn(f"this version of torch has no {name}")
    return name is None


def warn(cause: str) -> None:
    """Warn that recompute cannot save memory, because of `cause`.

    Every such warning is attributed to this function, so Python shows each text only once.
    """
    warnings.warn(
        f"recompute=True keeps the tensors that it would rebuild, because {cause}. It saves no "
        "memory on them. Gradients are not affected.",
        stacklevel=1,
    )
