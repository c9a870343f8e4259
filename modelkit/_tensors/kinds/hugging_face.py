"""The outputs of transformers and diffusers, and the batches of tokenizers and processors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from modelkit._modules.classes import is_a
from modelkit._tensors.kinds.containers import Container, DictContainer, Holds, Opener
from modelkit._tensors.kinds.mappings import UserDictContainer, is_plain_user_dict, open_mapping


class ModelOutputContainer(DictContainer):
    """An output of transformers' or diffusers'."""

    is_batch = is_output = True

    def holds(self, key: Any, value: Any) -> Holds | None:
        if type(value) in (list, tuple) and key == "pooler_output":
            return Holds.SAMPLES  # A vision tower's features, image by image.
        if key == "auxiliary_outputs":
            return Holds.STATE  # A detector's predictions, layer by layer.
        return super().holds(key, value)

    def rows_are_not_samples(self, key: Any) -> bool:
        # These have a row for each token, image or patch.
        return str(key).endswith(("router_logits", "image_hidden_states", "image_outputs"))


def is_beam_output(data: Any) -> bool:
    names = "GenerateBeamDecoderOnlyOutput", "GenerateBeamEncoderDecoderOutput"
    return is_a(data, "transformers", *names)


class BeamContainer(ModelOutputContainer):
    """The result of a beam search. Its `beam_indices` are row numbers of its `scores`, or -1."""

    def rows_are_not_samples(self, key: Any) -> bool:
        return True  # Some fields have a row for each beam, and some for each sequence.

    def prepare(self, name: str, batches: Sequence[Any], cuts: bool) -> None:
        if cuts and "beam_indices" in self.items:
            raise ValueError(
                f"{name} is the result of a beam search, whose beam_indices point at rows of the "
                "whole batch. Pass only its sequences and sequences_scores."
            )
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


def open_encoding(data: Any, opener: Opener) -> Container:
    return EncodingContainer(data) if is_plain_user_dict(data) else open_mapping(data, opener)


class EncodingContainer(UserDictContainer):
    """A `BatchEncoding` or a `BatchFeature`. A fast tokenizer adds an encoding for each sample.

    Collating one `BatchEncoding` for each sample keeps only the first one's encoding. Encodings
    that do not match the rows are dropped.
    """

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        ids = self.items.get("input_ids")
        self.holds_one_sample = isinstance(ids, list) and bool(ids) and isinstance(ids[0], int)
        self.is_batch = not self.holds_one_sample

    def prepare(self, name: str, batches: Sequence[Any], cuts: bool) -> None:
        if self.holds_one_sample:
            raise ValueError(
                f"{name} holds the tokens of a single text, and is no batch. Give the tokenizer a "
                "list of texts."
            )
        if not all(_has_an_encoding_for_each_row(batch) for batch in batches):
            for batch in batches:
                if "_encodings" in batch.attributes:
                    batch.attributes["_encodings"] = None

    def holds(self, key: Any, value: Any) -> Holds | None:
        if key == "skip_tensor_conversion":
            return Holds.CONSTANT
        if not isinstance(value, (list, tuple)) or not (key in self.items or key == "_encodings"):
            return super().holds(key, value)
        # A tokenizer makes no list of tensors, but collating its lists of ids does.
        is_tokenizers = is_a(self.data, "transformers", "BatchEncoding")
        return None if is_tokenizers and _first_tensor(value) is not None else Holds.SAMPLES


def _first_tensor(value: Any) -> Tensor | None:
    """The tensor that nested lists start with, if they start with one."""
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    return value if isinstance(value, Tensor) else None


def _has_an_encoding_for_each_row(batch: Container) -> bool:
    ids = batch.items.get("input_ids", next(iter(batch.items.values()), ()))
    if (tensor := _first_tensor(ids)) is not None and tensor.ndim:
        ids = tensor  # Collation makes a tensor for each position in the samples' lists of ids.
    encodings = batch.attributes.get("_encodings")
    return encodings is not None and len(encodings) == len(ids)
