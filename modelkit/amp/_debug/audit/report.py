"""What an audit found, and how it prints."""

import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass

import torch

from modelkit._stored import reduce_by_id

Bytes = dict[torch.dtype, int]
_ROWS = 8


@dataclass(frozen=True)
class Upcast:
    """All places where one op, in one type of module, turned half precision into float32.

    Attributes:
        op: The torch function that was called, such as `"group_norm"`.
        module_type: The name of the class of the modules that called it.
        modules: Each such module's name -> the float32 bytes that are kept because of it, there or
            downstream. The largest is first.

    Examples:
        >>> Upcast("softmax", "Attention", {"down.attn": 96, "up.attn": 32}).bytes
        128
    """

    __module__ = "modelkit.amp"

    op: str
    module_type: str
    modules: dict[str, int]

    @property
    def bytes(self) -> int:
        """The sum over `modules`."""
        return sum(self.modules.values())


@dataclass(frozen=True)
class Alternative:
    """A way to keep less that has a price. It was tried on a copy of the model.

    Attributes:
        code: It runs as it is after `import modelkit, torch`, with your model as `model`.
        saved_bytes: The sum of the report's `saved_bytes` after it.
        description: What it saves and what it costs.
    """

    code: str
    saved_bytes: int
    description: str

    __reduce__ = reduce_by_id


@dataclass(frozen=True, repr=False)
class AuditReport:
    """What one forward pass keeps for backward. Each storage counts once. It prints as tables.

    Attributes:
        model: The name of the model's class.
        dtype: What autocast ran in, or `torch.float32` if it was off.
        device: The type of device whose rules applied, such as `"cuda"`.
        simulated: Whether that device was simulated.
        saved_bytes: dtype -> the bytes of activations and inputs.
        weight_bytes: dtype -> the bytes of the weights that backward reads, and of what is made
            from weights alone, such as their casts.
        saved_bytes_by_module: `saved_bytes` by the name of the innermost module that made the
            tensor. The model itself is `""`.
        weight_bytes_by_module: `weight_bytes` by the module that owns or made the tensor.
        upcasts: Where half precision became float32, ranked by bytes.
        advice: The call of `optimize` that kept least when it was tried, or else of `cast`, which
            rounds weights for good. None if no call kept 5% less without losing precision. It runs
            as it is after `import modelkit, torch`, with your model as `model`.
        advised_bytes: The sum of `saved_bytes` after that call, or None without advice.
        module_types: The name of the class of each module in `saved_bytes_by_module`.
        alternatives: `cast` and the model's own checkpointing, where they keep 5% less. Each has
            its `code`, the sum of `saved_bytes` after it, and a `description` with its price.
        notes: Why a call was not advised, and the classes that write a formula out.

    Examples:
        >>> import torch
        >>> from modelkit import amp
        >>> report = amp.audit(torch.nn.Linear(8, 2), torch.ones(4, 8))
        >>> report.saved_bytes_by_module, report.module_types, report.advice
        ({'': {torch.float16: 64}}, {'': 'Linear'}, None)
    """

    __module__ = "modelkit.amp"

    model: str
    dtype: torch.dtype
    device: str
    simulated: bool
    saved_bytes: Bytes
    weight_bytes: Bytes
    saved_bytes_by_module: dict[str, Bytes]
    weight_bytes_by_module: dict[str, Bytes]
    upcasts: list[Upcast]
    advice: str | None
    # An older pickled report lacks these fields and reads the class attributes instead. A
    # `default_factory` would leave no class attribute, so each default is a plain value.
    advised_bytes: int | None = None
    module_types: dict[str, str] | None = None
    alternatives: tuple[Alternative, ...] = ()
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        where = f"simulated {self.device}" if self.simulated else self.device
        has_autocast = self.dtype != torch.float32
        mode = f"under {_name(self.dtype)} autocast" if has_autocast else "without autocast"
        totals = self.saved_bytes, self.weight_bytes
        dtypes = dict.fromkeys([*self.saved_bytes, *self.weight_bytes])
        rows = [
            [_name(dtype), *(size_of(part.get(dtype, 0)) for part in totals)] for dtype in dtypes
        ]
        rows.append(["total", *(size_of(sum(part.values())) for part in totals)])
        blocks = [
            f"{self.model} {mode} on {where}",
            _table([["Kept for backward", "activations", "weights"], *rows], "<>>"),
        ]
        if has_autocast or self.upcasts:
            blocks.append(self._describe_upcasts())
        advises_optimize = self.advice not in (None, *(other.code for other in self.alternatives))
        if not advises_optimize and self.saved_bytes_by_module:
            blocks.append(self._describe_holders())
        if self.device == "cpu" and has_autocast:
            note = (
                "CPU autocast has other rules than CUDA's, which also runs norms, softmax and "
                'upsampling in float32. Pass simulate="cuda" to see what a GPU would keep.'
            )
            blocks.append(textwrap.fill(note, 88))
        blocks += [textwrap.fill(note, 88) for note in self.notes]
        if advises_optimize:
            blocks.append(f"{self._describe_saving()}To keep less: {self.advice}")
        for other in self.alternatives:
            blocks.append(f"{textwrap.fill(other.description, 88)}\nTo keep less: {other.code}")
        return "\n\n".join(blocks)

    def _describe_saving(self) -> str:
        if self.advised_bytes is None:
            return ""
        saving = keeps(self.advised_bytes, sum(self.saved_bytes.values()))
        return f"Tried on a copy, this call {saving}.\n"

    def _describe_holders(self) -> str:
        sizes = Counter({name: sum(by.values()) for name, by in self.saved_bytes_by_module.items()})
        groups: dict[str, dict[str, int]] = defaultdict(dict)
        for name, size in sizes.most_common():
            groups[(self.module_types or {}).get(name, _label(name))][name] = size
        ranked = sorted(groups.items(), key=lambda group: -sum(group[1].values()))
        rest = {name: size for _, group in ranked[_ROWS:] for name, size in group.items()}
        rows = [["Activations made by", "places", "kept", "share", "most in"]]
        for kind, group in [*ranked[:_ROWS], *([("others", rest)] if rest else [])]:
            size, largest = sum(group.values()), max(group, key=group.__getitem__)
            share = f"{size / sizes.total():.0%}"
            rows.append([kind, str(len(group)), size_of(size), share, _label(largest)])
        return _table(rows, "<>>><")

    def _describe_upcasts(self) -> str:
        floor = sum(self.saved_bytes.values()) / 1000
        shown = [upcast for upcast in self.upcasts[:_ROWS] if upcast.bytes > floor]
        if not shown:
            return "No float32 worth naming is kept because of an upcast."
        rows = [["Half became float32 in", "op", "places", "kept", "most in"]]
        for upcast in shown:
            kept, worst = size_of(upcast.bytes), _label(next(iter(upcast.modules)))
            rows.append([upcast.module_type, upcast.op, str(len(upcast.modules)), kept, worst])
        if rest := self.upcasts[len(shown) :]:
            places, size = sum(len(u.modules) for u in rest), sum(u.bytes for u in rest)
            rows.append(["others", "", str(places), size_of(size), ""])
        return _table(rows, "<<>><")


def keeps(after: int, before: int) -> str:
    number, unit = size_of(after).split()
    return f"keeps {number} {unit}, not {size_of(before).removesuffix(f' {unit}')}"


def _label(name: str) -> str:
    return name or "(the model itself)"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def size_of(size: int) -> str:
    for shift, unit in (20, "MiB"), (10, "KiB"):
        if size >= 10 << shift:
            return f"{size / (1 << shift):,.0f} {unit}"
    return f"{size:,} B"


def _table(rows: list[list[str]], alignment: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignment, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
