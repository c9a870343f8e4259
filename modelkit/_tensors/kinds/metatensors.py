"""MONAI's `MetaTensor`, seen as a plain tensor beside the metadata of its samples."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from modelkit._modules.classes import is_a
from modelkit._tensors.equality import same_value
from modelkit._tensors.kinds.containers import Container, Inside, Values


def is_meta_tensor(value: Any) -> bool:
    return type(value) is not Tensor and is_a(value, "monai", "MetaTensor")


def share_their_metadata(tensors: Sequence[Any]) -> bool:
    """Whether one set of metadata describes every row of every tensor, as MONAI's ops assume."""
    first = tensors[0]
    return all(
        not _is_collated(tensor)
        and same_value(tensor.meta, first.meta)
        and same_value(tensor.applied_operations, first.applied_operations)
        for tensor in tensors
    )


def _is_collated(tensor: Any) -> bool:
    """Whether it has metadata for each row. A batch that is made by hand lacks the flag."""
    return bool(tensor.affine.ndim == 3 or (tensor.is_batch and "affine" not in tensor.meta))


class MetaTensorContainer(Container):
    """Its one item is the plain tensor. Its metadata is collated, as MONAI's loader gives it."""

    is_batch = True

    def __init__(self, data: Any) -> None:
        self.data, self.items, self.attributes = data, {(): data.as_tensor()}, {}

    def as_batch(self, name: str, cuts: bool) -> None:
        data = self.data
        rows, meta, operations = len(data), data.meta, data.applied_operations
        if not _is_collated(data):
            meta = {key: _repeated(value, rows) for key, value in meta.items()}
            operations = [list(operations) for _ in range(rows)]
        elif "affine" in meta and len(data.affine) != rows:
            raise ValueError(
                f"{name} is a MetaTensor with {rows} rows but the metadata of {len(data.affine)} "
                "samples, so the metadata cannot follow them. Drop it with .as_tensor()."
            )
        elif len(operations) != rows and not (data.is_batch and operations):
            operations = [list(operations) for _ in range(rows)]
        # An array that was put into the metadata of the whole batch is true of each sample.
        meta = {
            key: _repeated(value, rows)
            if getattr(value, "ndim", 0) and len(value) != rows
            else value
            for key, value in meta.items()
        }
        self.attributes = {"meta": meta, "applied_operations": operations}

    def align(self, name: str, batches: Sequence[Any]) -> None:
        # Files differ in their headers. As in MONAI's collation, the keys that all have are kept.
        metas = [batch.attributes["meta"] for batch in batches]
        common = [key for key in metas[0] if all(key in meta for meta in metas)]
        for batch, meta in zip(batches, metas, strict=True):
            batch.attributes["meta"] = {key: meta[key] for key in common}

    def inside(self, key: Any, value: Any) -> Inside | None:
        return {"meta": Inside.METADATA, "applied_operations": Inside.SAMPLES}.get(key)

    def rebuild(self, items: Values, attributes: Values) -> Any:
        new = items[()].as_subclass(type(self.data)).copy_meta_from(self.data, copy_attr=False)
        new.meta, new.is_batch = dict(attributes["meta"]), True
        # MONAI's transforms append to these lists, so the input must not share them.
        new.applied_operations = [
            list(entry) if isinstance(entry, list) else entry
            for entry in attributes["applied_operations"]
        ]
        new.clear_pending_operations()
        for operation in self.data.pending_operations:
            new.push_pending_operation(operation)
        return new


def _repeated(value: Any, rows: int) -> Any:
    try:
        return default_collate([value] * rows)
    except TypeError:  # It collates only tensors, arrays, numbers, strings and their containers.
        return [value] * rows
