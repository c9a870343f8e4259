"""Batches as libraries make them. Each is a function of the samples' ids, and so its own oracle."""

import functools
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch
import transformers
from monai.data import MetaTensor, list_data_collate
from monai.transforms import Flip
from PIL import Image
from tensordict import TensorDict
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import default_collate
from torch_geometric.data import Batch, Data

from modelkit import ModelOutput


class Producer(NamedTuple):
    make: Any
    promise: str
    """"plain": right, but for a tie of two lengths at one size. "untold": right or refused.

    "unruly": it breaks a rule, and is refused at all sizes but the one where it looks ordinary.
    """
    options: dict
    """What its user would pass."""


PRODUCERS = {}


def producer(promise, **options):
    def add(make):
        PRODUCERS[make.__name__] = Producer(
            functools.cache(torch.no_grad()(make)), promise, options
        )

    return add


def sample(i, *shape):
    return torch.from_numpy(np.random.default_rng(i).random(shape, "float32"))


def stacked(ids, *shape):
    return torch.stack([sample(i, *shape) for i in ids])


def token_ids(ids):
    return (stacked(ids, 4) * 9).long() + 3


def detections(i):
    return {"boxes": sample(i, i * 7 % 4, 4), "labels": torch.arange(i * 7 % 4) + i}


def words(i):
    return ["abc"[(i + j) % 3] for j in range(1 + i * 5 % 3)]


@functools.cache
def tokenizer():
    inner = Tokenizer(models.WordLevel({"_": 0, "a": 1, "b": 2, "c": 3}, "_"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="_")


@functools.cache
def network(name):
    torch.manual_seed(0)
    tiny = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    tiny |= {"num_attention_heads": 2}
    if name == "gru":
        return nn.GRU(2, 9, num_layers=3, batch_first=True)
    if name == "lstm":
        return nn.LSTM(2, 9, num_layers=2, batch_first=True)
    if name == "clip":
        text = {**tiny, "vocab_size": 12, "bos_token_id": 1, "eos_token_id": 2}
        vision = {**tiny, "image_size": 4, "patch_size": 2}
        return transformers.CLIPModel(
            transformers.CLIPConfig(text_config=text, vision_config=vision)
        )
    config = transformers.LlamaConfig(**tiny, vocab_size=12, pad_token_id=0, eos_token_id=None)
    return transformers.LlamaForCausalLM(config).eval()


class Declared(ModelOutput, per_sample="boxes", dims={"state": 1, "classes": None}):
    boxes: list
    state: torch.Tensor
    classes: list


class Undeclared(ModelOutput):
    y: torch.Tensor
    boxes: tuple


@producer("plain")
def loader_of_tuples(ids):
    return default_collate([(sample(i, 2), i, f"{i}.png") for i in ids])


@producer("plain", dims={"size": 0})
def loader_with_a_size(ids):
    return default_collate([{"x": sample(i, 2), "size": [i, i + 1, 7]} for i in ids])


@producer("plain", dims={"pair": 0})
def loader_with_a_pair_of_strings(ids):
    return default_collate([{"y": i, "pair": (f"q{i}", f"a{i}")} for i in ids])


@producer("plain", dims={"pair": 0})
def pinned_pair_of_strings(ids):
    return {"y": torch.tensor(ids), "pair": [[f"{kind}{i}" for i in ids] for kind in "qa"]}


@producer("plain", dims={"chat": 0})
def loader_with_a_chat(ids):
    chats = [[{"text": f"q{i}"}, {"text": f"a{i}"}] for i in ids]
    return default_collate([{"y": len(chat), "chat": chat} for chat in chats])


@producer("plain", per_sample="words")
def slice_of_a_dataset(ids):
    columns = {"words": [words(i) for i in ids], "tags": [[i] * 2 for i in ids], "y": list(ids)}
    columns["chat"] = [[{"text": f"q{i}"}, {"text": "ok"}] for i in ids]
    return datasets.Dataset.from_dict(columns)[:]


@producer("plain", per_sample=("0", "1"))
def zipped_images_and_targets(ids):
    return tuple(zip(*[(sample(i, 3, 2, 2 + i), detections(i)) for i in ids], strict=True))


@producer("plain")
def zipped_names_and_labels(ids):
    return tuple(zip(*[(f"{i}.png", i % 2) for i in ids], strict=True))


@producer("plain", per_sample="images")
def four_channel_images(ids):
    return {"images": [sample(i, 4, 2, 2) for i in ids], "y": np.array(ids)}


@producer("plain", dims={"levels": 0})
def pyramid(ids):
    return {"levels": [stacked(ids, side, side) for side in (8, 4, 2, 1)], "y": list(ids)}


@producer("plain", per_sample="levels.*")
def boxes_of_each_level(ids):
    levels = [[sample(i, 5 + level + i % 2 + 4, 4) for i in ids] for level in range(2)]
    return {"levels": levels, "y": torch.tensor(ids)}


@producer("plain")
def pictures_and_scores(ids):
    pictures = [Image.new("L", (2, 2), i) for i in ids]
    return {"picture": pictures, "score": [torch.tensor(i / 2) for i in ids], "id": ids}


@producer("untold", per_sample="boxes")
def no_boxes_as_a_flat_tensor(ids):
    boxes = [sample(i, 9, 4) if i % 2 == 0 else torch.tensor([]) for i in ids]
    return {"y": torch.tensor(ids), "boxes": boxes}


@producer("plain")
def optional_masks(ids):
    return {"y": torch.tensor(ids), "mask": [sample(i, 9, 2) if i % 3 else None for i in ids]}


@producer("plain")
def tokens_as_lists(ids):
    return tokenizer()([" ".join(words(i)) for i in ids], return_offsets_mapping=True)


@producer("plain")
def pixels_as_lists(ids):
    pictures = [Image.new("RGB", (4, 4), (i, 0, 9)) for i in ids]
    return transformers.ViTImageProcessor(size={"height": 3, "width": 3})(pictures)


@producer("plain")
def language_model(ids):
    return network("llama")(token_ids(ids), output_hidden_states=True)


@producer("plain")
def generation(ids):
    options = {"return_dict_in_generate": True, "output_scores": True, "output_hidden_states": True}
    return network("llama").generate(token_ids(ids), max_new_tokens=2, **options)


@producer("plain")
def scans(ids):
    meta = [{"name": f"{i}.nii", "spacing": [i, 2], "tags": ["ct", f"{i}"]} for i in ids]
    images = [MetaTensor(sample(i, 1, 2, 2), meta=m) for i, m in zip(ids, meta, strict=True)]
    return list_data_collate([{"image": Flip(0)(image)} for image in images])


@producer("plain")
def graphs(ids):
    edges = torch.tensor([[0, 1], [1, 0]])
    return Batch.from_data_list([Data(sample(i, 2 + i % 3, 2), edges) for i in ids]), list(ids)


@producer("plain")
def rollouts(ids):
    return TensorDict({"obs": stacked(ids, 3), "next": {"obs": stacked(ids, 2)}}, [len(ids)])


@producer("plain")
def declared_layout(ids):
    boxes = [detections(i)["boxes"] for i in ids]
    return {"pred": Declared(boxes, network("gru")(stacked(ids, 4, 2))[1], ["cat", "dog"])}


@producer("untold", dims={"": 0})
def two_views_with_a_declared_layout(ids):
    return [PRODUCERS["declared_layout"].make(ids)["pred"]] * 2


@producer("untold", per_sample="")
def detector(ids):
    return [detections(i) for i in ids]


@producer("untold", per_sample="")
def images_alone(ids):
    return [sample(i, 3, 2, 2) for i in ids]


@producer("unruly", per_sample="boxes")
def output_with_a_tuple_of_boxes(ids):
    return Undeclared(torch.tensor(ids), tuple(sample(i, 1 + i, 4) for i in ids))


@producer("untold", dims={"": 0})
def noisy_and_clean(ids):
    return default_collate([(sample(i, 2), -sample(i, 2)) for i in ids])


@producer("untold", dims={"": 0})
def loader_of_sentence_pairs(ids):
    return default_collate([(f"source {i}", f"target {i}") for i in ids])


@producer("untold", dims={"position_ids": 1})
def rotary_positions(ids):
    return {"input_ids": token_ids(ids), "position_ids": stacked(ids, 3, 4).swapaxes(0, 1)}


@producer("untold", dims={"logits_per_text": 1, "text_embeds": None, "text_model_output": None})
def zero_shot(ids):
    return network("clip")(token_ids(range(30, 33)), stacked(ids, 3, 4, 4))


@producer("unruly", dims={"classes": None})
def class_names(ids):
    return {"classes": ["cat", "dog"], "logits": stacked(ids, 2)}


@producer("unruly", dims={"weight": None})
def class_weights(ids):
    return {"weight": torch.arange(5.0), "logits": stacked(ids, 5)}


@producer("unruly", dims={"spacing": None})
def spacing(ids):
    return {"image": stacked(ids, 2), "spacing": (1.0, 1.0, 2.5)}


@producer("unruly", dims={"state": 1})
def gru_state(ids):
    return dict(zip(["output", "state"], network("gru")(stacked(ids, 4, 2)), strict=True))


@producer("unruly", dims={"1": 1})
def gru_output(ids):
    return network("gru")(stacked(ids, 4, 2))


@producer("unruly", dims={"1": 1})
def lstm_output(ids):
    return network("lstm")(stacked(ids, 4, 2))
