"""MONAI's `MetaTensor`, seen as a plain tensor beside the metadata of its samples."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from modelkit._modules.classes import is_a
from modelkit._tensors.kinds.containers import Container, Holds, Values


def is_meta_tensor(value: Any) -> bool:
    return type(value) is not Tensor and is_a(value, "monai", "MetaTensor")


class MetaTensorContainer(Container):
    """Its one item is the plain tensor, and its attributes are its metadata."""

    def __init__(self, data: Any) -> None:
        self.data, self.items = data, {(): data.as_tensor()}
        self.attributes = {
            "meta": data.meta,
            "applied_operations": data.applied_operations,
            "pending_operations": data.pending_operations,
        }
        # Whether there is metadata for each row. A batch that is made by hand lacks the flag.
        self.is_collated = data.affine.ndim == 3 or (data.is_batch and "affine" not in data.meta)

    def prepare(self, name: str, batches: Sequence[Any], cuts: bool) -> None:
        if len(batches) == 1 and not self.is_collated:
            return  # Its one set of metadata is true of any of its rows.
        for batch in batches:
            batch._collate(name)
        # Files differ in their headers. As in MONAI's collation, the keys that all have are kept.
        metas = [batch.attributes["meta"] for batch in batches]
        common = [key for key in metas[0] if all(key in meta for meta in metas)]
        for batch, meta in zip(batches, metas, strict=True):
            batch.attributes["meta"] = {key: meta[key] for key in common}
        shapes = sorted({tuple(batch.data.shape[1:]) for batch in batches})
        # For a sample without operations, MONAI's collation puts a string in place of the list.
        entries = (entry for batch in batches for entry in batch.attributes["applied_operations"])
        if len(shapes) > 1 and any(entry and not isinstance(entry, str) for entry in entries):
            raise ValueError(
                f"{name} is a MetaTensor with samples of shapes {shapes[0]} and {shapes[-1]}. "
                "After padding, its applied operations would be inverted wrongly. Pad each sample "
                "with MONAI's SpatialPad, or drop the metadata with .as_tensor()."
            )

    def _collate(self, name: str) -> None:
        """Give each row metadata and operations of its own, as MONAI's loader does."""
        data, rows = self.data, len(self.data)
        if not self.is_collated:
            self.attributes["meta"] = {k: _repeated(value, rows) for k, value in data.meta.items()}
        elif "affine" in data.meta and len(data.affine) != rows:
            raise ValueError(
                f"{name} is a MetaTensor with {rows} rows but the metadata of {len(data.affine)} "
                "samples, so the metadata cannot follow them. Drop it with .as_tensor()."
            )
        operations = data.applied_operations
        if not (data.is_batch and self.is_collated and operations):
            is_flat = not any(isinstance(entry, list) for entry in operations)
            self.attributes["applied_operations"] = [operations] * rows if is_flat else operations
        self.is_collated = True

    def holds(self, key: Any, value: Any) -> Holds | None:
        if key == ():
            return None
        if key == "pending_operations" or not self.is_collated:
            return Holds.CONSTANT
        return Holds.METADATA if key == "meta" else Holds.SAMPLES

    def rebuild(self, items: Values, attributes: Values) -> Any:
        new = items[()].as_subclass(type(self.data)).copy_meta_from(self.data, copy_attr=False)
        new.meta, new.is_batch = dict(attributes["meta"]), self.is_collated or self.data.is_batch
        # MONAI's transforms append to these lists, so the input must not share them.
        new.applied_operations = [
            list(entry) if isinstance(entry, list) else entry
            for entry in attributes["applied_operations"]
        ]
        new.clear_pending_operations()
        for operation in attributes["pending_operations"]:
            new.push_pending_operation(operation)
        return new


def _repeated(value: Any, rows: int) -> Any:
    try:
        return default_collate([value] * rows)
    except TypeError:  # It collates only tensors, arrays, numbers, strings and their containers.
        return [value] * rows
