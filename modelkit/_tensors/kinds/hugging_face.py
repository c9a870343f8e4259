"""transformers' outputs, its tokenizers' and processors' batches, and its caches."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from modelkit._modules.classes import is_a
from modelkit._tensors.kinds.containers import Columns, Container, DictContainer, Inside, Values
from modelkit._tensors.kinds.mappings import UserDictContainer, is_plain_user_dict, open_mapping

_FOR_EACH_LAYER_OR_STEP = "hidden_states", "attentions", "logits", "scores"


class ModelOutputContainer(DictContainer):
    """An output of transformers', whose field names tell what its tuples have an item for."""

    is_batch = True

    def inside(self, key: Any, value: Any) -> Inside | None:
        if type(value) in (list, tuple) and key == "pooler_output":
            return Inside.SAMPLES  # A vision tower's features, image by image.
        if type(value) is tuple and str(key).endswith(_FOR_EACH_LAYER_OR_STEP):
            return Inside.KNOWN
        return super().inside(key, value)


def is_beam_output(data: Any) -> bool:
    names = "GenerateBeamDecoderOnlyOutput", "GenerateBeamEncoderDecoderOutput"
    return is_a(data, "transformers", *names)


class BeamContainer(ModelOutputContainer):
    """The result of a beam search. Its `beam_indices` are row numbers of its `scores`, or -1."""

    def columns(self, alike: Sequence[Any]) -> None:
        return None

    def as_batch(self, name: str, cuts: bool) -> None:
        if cuts and "beam_indices" in self.items:
            raise ValueError(
                f"{name} is the result of a beam search, whose beam_indices point at rows of the "
                "whole batch. Pass only its sequences and sequences_scores."
            )

    def align(self, name: str, batches: Sequence[Any]) -> None:
        if len(batches) == 1 or not all("beam_indices" in batch.items for batch in batches):
            return
        offset, width = 0, max(batch.items["beam_indices"].shape[1] for batch in batches)
        for batch in batches:
            steps = batch.items.get("scores") or batch.items.get("logits")
            if not steps:
                raise ValueError(
                    f"{name} is the result of a beam search without scores, so nothing shows how "
                    "far to shift its beam_indices. Call generate with output_scores=True."
                )
            indices = batch.items["beam_indices"]
            indices = indices.where(indices < 0, indices + offset)
            gap = (0, width - indices.shape[1])
            batch.items["beam_indices"] = nn.functional.pad(indices, gap, value=-1)
            offset += len(steps[0])


def open_encoding(data: Any) -> Container:
    return EncodingContainer(data) if is_plain_user_dict(data) else open_mapping(data)


class EncodingContainer(UserDictContainer):
    """A `BatchEncoding` or a `BatchFeature`. A fast tokenizer adds an encoding for each sample.

    Collating one `BatchEncoding` for each sample keeps only the first one's encoding. Encodings
    that do not match the rows are dropped.
    """

    is_batch = True

    def columns(self, alike: Sequence[Any]) -> tuple[Columns, Columns] | None:
        columns = super().columns(alike)
        return None if columns and any(columns[1].get("_encodings", ())) else columns

    def align(self, name: str, batches: Sequence[Any]) -> None:
        if not all(_has_an_encoding_for_each_row(batch) for batch in batches):
            for batch in batches:
                if "_encodings" in batch.attributes:
                    batch.attributes["_encodings"] = None

    def inside(self, key: Any, value: Any) -> Inside | None:
        if key == "_encodings" and value is not None:
            return Inside.SAMPLES
        if key == "skip_tensor_conversion":
            return Inside.CONSTANT
        # An image processor's labels are a list of arrays or mappings, which may be anything.
        first = value[0] if type(value) is list and value else None
        is_known = key in self.items and isinstance(first, (int, float, list, tuple))
        return Inside.KNOWN if is_known else super().inside(key, value)


def _has_an_encoding_for_each_row(batch: Container) -> bool:
    ids = batch.items.get("input_ids", next(iter(batch.items.values()), ()))
    if isinstance(ids, list) and ids and isinstance(ids[0], Tensor) and ids[0].ndim:
        ids = ids[0]  # Collation makes a tensor for each position in the samples' lists of ids.
    encodings = batch.attributes.get("_encodings")
    return encodings is not None and len(encodings) == len(ids)


_CACHE_LAYERS = "CacheLayerMixin", "LinearAttentionCacheLayerMixin", "DummyLayer"
_BATCH_FIRST = *_CACHE_LAYERS, "Cache", "ReformerDynamicCache", "xLSTMCache"
_PREALLOCATED_OR_PACKED = "StaticCache", "StaticLayer", "QuantizedCache", "BaseQuantizedLayer"


def is_cache(data: Any) -> bool:
    """Whether it is a cache or one of its layers. Some models' caches have no base class."""
    ends = "Cache", "CacheLayer"
    names = [cls.__name__ for cls in type(data).__mro__ if cls.__name__.endswith(ends)]
    return is_a(data, "transformers", *_CACHE_LAYERS, *names)


class CacheContainer(Container):
    """A model writes to its cache, so a new one shares nothing that can be written to."""

    has_identity = is_batch = is_always_rebuilt = True

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        # These follow its tensors.
        self.placement = {k: self.attributes.pop(k, None) for k in ("device", "dtype")}

    def rebuild(self, items: Values, attributes: Values) -> Any:
        from modelkit._tensors.walk import leaves  # The walk imports this file.

        placement = {}
        for name, value in attributes.items():
            pairs = zip(leaves(self.attributes[name]), leaves(value), strict=False)
            for (_, old), (_, new) in pairs:
                if isinstance(old, Tensor) and isinstance(new, Tensor) and old.ndim:
                    for key, was in self.placement.items():
                        if getattr(old, key) == was:
                            placement[key] = getattr(new, key)
        cache = super().rebuild({}, {**attributes, **placement})
        return cache if is_a(cache, "transformers", *_CACHE_LAYERS) else _unshared(cache)

    def as_batch(self, name: str, cuts: bool) -> None:
        is_known = is_a(self.data, "transformers", *_BATCH_FIRST)
        if not is_known or is_a(self.data, "transformers", *_PREALLOCATED_OR_PACKED):
            raise ValueError(
                f"{name} is a {type(self.data).__name__}, which cannot be cut or joined by sample. "
                "Leave it out, or call the model with use_cache=False."
            )

    def align(self, name: str, batches: Sequence[Any]) -> None:
        if is_a(self.data, "transformers", "CacheLayerMixin"):
            lengths = sorted({int(batch.data.get_seq_length()) for batch in batches})
            if len(lengths) > 1:
                raise ValueError(
                    f"{name} is a cache's {type(self.data).__name__} with {lengths[0]} tokens in "
                    f"one batch and {lengths[-1]} in another. Pad the inputs to one length, or "
                    "call the model with use_cache=False."
                )

    def inside(self, key: Any, value: Any) -> Inside:
        is_placeholder = isinstance(value, Tensor) and value.shape == (0,)
        return Inside.CONSTANT if is_placeholder or key == "seqlen_offset" else Inside.STATE


def _unshared(value: Any) -> Any:
    """A copy of a cache. It shares only keys and values that are replaced and not overwritten."""
    if isinstance(value, Tensor):
        return value.clone()
    if type(value) in (list, tuple):
        return type(value)(map(_unshared, value))
    if not (isinstance(value, dict) or is_cache(value)):
        return value
    shared = ("keys", "values") if is_a(value, "transformers", "DynamicLayer") else ()
    new = copy.copy(value)
    parts = new if isinstance(new, dict) else vars(new)
    parts.update({key: _unshared(part) for key, part in parts.items() if key not in shared})
    return new
