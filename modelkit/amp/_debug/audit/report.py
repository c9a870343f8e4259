"""What an audit found, and how it prints."""

import textwrap
from dataclasses import dataclass

import torch

Bytes = dict[torch.dtype, int]
_ROWS = 8


@dataclass(frozen=True)
class Upcast:
    """All places where one op, in one type of module, turned half precision into float32."""

    __module__ = "modelkit.amp"

    op: str
    module_type: str
    modules: dict[str, int]
    """Each module's name -> the float32 bytes that are kept because of it. The largest is first."""

    @property
    def bytes(self) -> int:
        return sum(self.modules.values())


@dataclass(frozen=True, repr=False)
class AuditReport:
    """What one forward pass under autocast keeps for backward. Each storage counts once."""

    __module__ = "modelkit.amp"

    model: str
    dtype: torch.dtype
    device: str
    simulated: bool
    saved_bytes: Bytes
    """Activations and inputs."""
    weight_bytes: Bytes
    """Weights that backward reads, and what is made from weights alone, such as their casts."""
    saved_bytes_by_module: dict[str, Bytes]
    """By the innermost module that made or, for a weight, owns the tensor. The root is `""`."""
    weight_bytes_by_module: dict[str, Bytes]
    upcasts: list[Upcast]
    """Ranked by their bytes."""
    advice: str | None
    """The call that would save memory, if any would."""

    def __repr__(self) -> str:
        where = f"simulated {self.device}" if self.simulated else self.device
        totals = self.saved_bytes, self.weight_bytes
        dtypes = dict.fromkeys([*self.saved_bytes, *self.weight_bytes])
        rows = [[_name(dtype), *(_size(part.get(dtype, 0)) for part in totals)] for dtype in dtypes]
        rows.append(["total", *(_size(sum(part.values())) for part in totals)])
        blocks = [
            f"{self.model} under {_name(self.dtype)} autocast on {where}",
            _table([["Kept for backward", "activations", "weights"], *rows], "<>>"),
            self._describe_upcasts(),
        ]
        if self.device == "cpu":
            note = (
                "CPU autocast has other rules than CUDA's, which also runs norms, softmax and "
                'upsampling in float32. Pass simulate="cuda" to see what a GPU would keep.'
            )
            blocks.append(textwrap.fill(note, 88))
        if self.advice:
            blocks.append(f"To keep less: {self.advice}")
        return "\n\n".join(blocks)

    def _describe_upcasts(self) -> str:
        floor = sum(self.saved_bytes.values()) / 1000
        shown = [upcast for upcast in self.upcasts[:_ROWS] if upcast.bytes > floor]
        if not shown:
            return "No float32 worth naming is kept because of an upcast."
        rows = [["Half became float32 in", "op", "places", "kept", "most in"]]
        for upcast in shown:
            worst = next(iter(upcast.modules)) or "(the model itself)"
            rows.append(
                [
                    upcast.module_type,
                    upcast.op,
                    str(len(upcast.modules)),
                    _size(upcast.bytes),
                    worst,
                ]
            )
        if rest := self.upcasts[len(shown) :]:
            places, size = sum(len(u.modules) for u in rest), sum(u.bytes for u in rest)
            rows.append(["others", "", str(places), _size(size), ""])
        return _table(rows, "<<>><")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _size(size: int) -> str:
    for shift, unit in (20, "MiB"), (10, "KiB"):
        if size >= 10 << shift:
            return f"{size / (1 << shift):,.0f} {unit}"
    return f"{size:,} B"


def _table(rows: list[list[str]], alignment: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignment, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
