"""Evaluation loops of transformers, diffusers and MONAI, over batches of uneven sizes."""

import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from diffusers.pipelines.stable_diffusion import StableDiffusionPipelineOutput
from monai.data import MetaTensor, decollate_batch, list_data_collate
from monai.losses import DiceLoss
from monai.networks.nets import BasicUNetPlusPlus, VarAutoEncoder
from monai.transforms import Compose, Flip, SpatialPad
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import default_collate
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn
from transformers import (
    BertConfig,
    BertForTokenClassification,
    DetrImageProcessor,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
)

from modelkit import concatenate, split, take
from modelkit._tensors.equality import same_value
from tests.tensors.helpers import advised, refusal

TEXTS = ["a b", "c", "a b c a", "b b c", "c a"]


@pytest.fixture
def tokenizer():
    words = Tokenizer(models.WordLevel({"_": 0, "a": 1, "b": 2, "c": 3}, "_"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")


@pytest.mark.parametrize("return_tensors", ["pt", "np", None])
def test_a_tokenizers_encodings_follow_their_samples(tokenizer, return_tensors):
    def encode(texts):
        return tokenizer(texts, padding=bool(return_tensors), return_tensors=return_tensors)

    whole = encode(TEXTS)
    joined = concatenate((encode(texts) for texts in split(TEXTS, 2)), pad=0)
    assert (type(joined), same_value(joined, whole)) == (type(whole), True)
    assert joined.tokens(4) == ["c", "a"]
    second = split(whole, 2)[1]
    assert (second.tokens(0), list(second.input_ids[0])) == (list("abca"), [1, 2, 3, 1])


@pytest.mark.parametrize("return_tensors", ["pt", None])
def test_a_tokenizers_batch_with_as_many_tokens_as_samples_is_not_refused(
    tokenizer, return_tensors
):
    whole = tokenizer(["a b", "b c"], return_tensors=return_tensors, return_offsets_mapping=True)
    for batch in whole, dict(whole):
        assert same_value(concatenate(split(batch, 1)), batch)
        assert list(take(batch, [1])["input_ids"][0]) == [2, 3]
    assert take(whole, [1]).tokens(0) == ["b", "c"]


@pytest.mark.parametrize("return_tensors", ["pt", None])
def test_the_one_encoding_that_a_collation_keeps_is_dropped(tokenizer, return_tensors):
    samples = [tokenizer(text, return_tensors=return_tensors) for text in "abc"]
    whole, *batches = map(default_collate, (samples, samples[:2], samples[2:]))
    assert len(whole.encodings) == 1
    dims = None if return_tensors else {"": 0}
    assert return_tensors or "more than one way" in refusal(split, whole, 2)
    results = concatenate(batches, dims=dims), split(whole, 2, dims=dims)[1]
    for result, expected in zip(results, (whole, batches[1]), strict=True):
        assert (same_value(result, expected), result.encodings) == (True, None)


def test_a_token_classifier_with_dynamic_padding(tokenizer):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    model = BertForTokenClassification(
        BertConfig(vocab_size=4, num_hidden_layers=1, **sizes)
    ).eval()

    def run(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = (batch.input_ids % 2).masked_fill(batch.attention_mask == 0, -100)
        return model(**batch, labels=labels, output_hidden_states=True), labels, texts

    joined, labels, texts = concatenate(map(run, split(TEXTS, 2)), pad=-100)
    whole, expected, _ = run(TEXTS)
    assert (type(joined), list(joined), texts) == (type(whole), list(whole), TEXTS)
    assert (joined.loss.shape, len(joined.hidden_states)) == ((3,), 2)
    assert torch.equal(labels, expected)
    real = labels != -100
    torch.testing.assert_close(joined.logits[real], whole.logits[real])
    torch.testing.assert_close(joined.hidden_states[1][real], whole.hidden_states[1][real])


def test_scores_of_each_generated_token_are_not_taken_for_samples():
    config = GPT2Config(vocab_size=4, n_embd=8, n_layer=1, n_head=1)
    model = GPT2LMHeadModel(config).eval()

    def generate(size, steps):
        options = {"return_dict_in_generate": True, "output_scores": True, "use_cache": False}
        return model.generate(torch.ones(size, 2, dtype=int), max_new_tokens=steps, **options)

    joined = concatenate([generate(2, 2), generate(1, 2)])
    assert [scores.shape for scores in joined.scores] == [(3, 4)] * 2
    batches = [generate(2, 2), generate(1, 3)]
    pad = advised(refusal(concatenate, batches), "pad", -1e9)[0]
    pad = advised(refusal(concatenate, batches, pad=pad), "pad", 0)[0]
    joined = concatenate(batches, pad=pad)
    assert joined.sequences[:2].tolist() == [[*row, 0] for row in batches[0].sequences.tolist()]
    assert joined.scores[2].tolist() == [[-1e9] * 4] * 2 + batches[1].scores[2].tolist()


def test_a_models_config_is_a_constant():
    configs = [BertConfig(architectures=["a", "b"]), DDIMScheduler(trained_betas=[0.1, 0.2]).config]
    for part in split([torch.ones(2), *configs], 1):
        assert [id(config) for config in part[1:]] == [id(config) for config in configs]


@pytest.mark.parametrize("output_type", ["pil", "np"])
def test_a_diffusion_pipelines_images(output_type):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = UNet2DModel(4, block_out_channels=(32,), **blocks)
    pipeline = DDIMPipeline(unet, DDIMScheduler())
    outputs = [pipeline(n, num_inference_steps=1, output_type=output_type) for n in (2, 1)]
    joined = concatenate(outputs)
    assert (type(joined), len(joined.images)) == (type(outputs[0]), 3)
    assert np.array_equal(joined.images[2], outputs[1].images[0])
    inputs = {"sample": torch.rand(3, 3, 4, 4), "timestep": torch.tensor(5)}
    torch.testing.assert_close(concatenate(unet(**p) for p in split(inputs, 2)), unet(**inputs))


def test_an_image_processors_labels_are_not_joined_by_position():
    def process(*counts):
        box = {"bbox": [1, 1, 2, 2], "category_id": 0, "area": 4}
        notes = [{"image_id": n, "annotations": [box] * n} for n in counts]
        images = [np.zeros((8, 8, 3), "uint8")] * len(counts)
        return DetrImageProcessor(do_resize=False)(images, notes, return_tensors="pt")

    assert same_value(concatenate([process(1, 2), process(3, 1)]), process(1, 2, 3, 1))
    assert same_value(concatenate([process(1), process(1)]), process(1, 1))


def test_a_pipelines_flags_are_samples():
    output = StableDiffusionPipelineOutput(np.zeros((2, 4, 4, 3)), [False, False])
    assert concatenate(split(output, 1)).nsfw_content_detected == [False, False]


def test_a_torchvision_detector():
    sizes = {"num_classes": 3, "min_size": 64, "max_size": 64, "box_detections_per_img": 4}
    model = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, **sizes).eval()
    images = torch.rand(4, 3, 64, 64)
    with torch.no_grad():
        whole, *batches = map(model, (images, *split(images, 2)))
        features = [model.backbone(part) for part in split(images, 2)]
    assert [len(each["boxes"]) for each in whole] == [4] * 4
    (per_sample,) = advised(refusal(concatenate, batches), "per_sample")
    torch.testing.assert_close(concatenate(batches, per_sample=per_sample), whole)
    torch.testing.assert_close(split(whole, 2, per_sample=per_sample), batches)
    torch.testing.assert_close(split(concatenate(features), 2), features)


@pytest.mark.parametrize("size", [1, 2])
def test_monais_lists_and_tuples_of_maps(size):
    images = list_data_collate([MetaTensor(torch.rand(1, 32, 32)) for _ in range(6)])
    for model in (
        BasicUNetPlusPlus(2, features=[2] * 6, deep_supervision=True),
        VarAutoEncoder(2, (1, 32, 32), 1, 2, (2,), (2,)),
    ):
        outputs = [model.eval()(part) for part in split(images, size)]
        joined = concatenate({"image": images[:size], "pred": each} for each in outputs)
        torch.testing.assert_close(joined["pred"], model(images), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close([part["pred"] for part in split(joined, size)], outputs)


def scan(index, width=2, **meta):
    affine = torch.diag(torch.tensor([index + 1.0, 1, 1, 1]))
    meta = {"name": f"scan {index}", "shape": np.array([index, 2]), "dims": [index, 1], **meta}
    image = MetaTensor(torch.full((1, 2, 2, width), float(index)), affine, meta)
    return Flip(index % 3)(image)


def assert_samples(batch, expected):
    assert (type(batch), batch.is_batch) == (MetaTensor, True)
    for ours, theirs in zip(
        *map(decollate_batch, (batch, list_data_collate(expected))), strict=True
    ):
        assert torch.equal(ours, theirs)
        assert same_value(ours.meta, theirs.meta)
        assert same_value(ours.applied_operations, theirs.applied_operations)


class TestMetaTensor:
    def test_metadata_follows_the_samples(self):
        scans = [scan(i) for i in range(5)]
        batches = [list_data_collate(scans[start : start + 2]) for start in (0, 2, 4)]
        # torch alone keeps the first batch's.
        assert len(torch.cat(batches).affine) == 2
        joined = concatenate({"image": batch} for batch in batches)["image"]
        assert_samples(joined, scans)
        for part, expected in zip(split(joined, 3), (scans[:3], scans[3:]), strict=True):
            assert_samples(part, expected)
            assert part.untyped_storage().data_ptr() == joined.untyped_storage().data_ptr()
        assert_samples(concatenate(split(joined, 1)), scans)

    def test_the_results_metadata_is_its_own(self):
        batch = list_data_collate([scan(0), scan(1)])
        for result in concatenate([batch]), split(batch, 2)[0]:
            result.meta["new"] = 1
            result.applied_operations[0].clear()
            result.push_pending_operation({})
        assert "new" not in batch.meta
        assert (len(batch.applied_operations[0]), batch.pending_operations) == (1, [])

    def test_single_images_with_a_batch_dimension_added(self):
        scans = [scan(i) for i in range(3)]
        assert_samples(concatenate(each[None] for each in scans), scans)
        mixed = [scans[0][None], list_data_collate(scans[1:])]
        assert_samples(concatenate(mixed), scans)

    def test_one_set_of_metadata_for_all_rows_stays_so_until_it_is_joined(self):
        image = MetaTensor(torch.rand(4, 2), torch.eye(4) * 2, {"name": "a", "of": None})
        parts = split(image, 3)
        assert (parts[1].is_batch, same_value(parts[1].meta, image.meta)) == (False, True)
        assert concatenate(parts).meta["name"] == list("aaaa")
        other = MetaTensor(torch.rand(1, 2), meta={"name": "b", "of": None})
        assert concatenate([image, other]).meta["name"] == list("aaaab")

    def test_a_batch_that_is_made_by_hand(self):
        affines = torch.stack([torch.eye(4) * i for i in (1, 2, 3)]).double()
        parts = split(MetaTensor(torch.rand(3, 1, 2), affines), 2)
        assert torch.equal(concatenate(parts[::-1]).affine, affines[[2, 0, 1]])

    def test_an_array_in_the_metadata_of_a_whole_batch(self):
        batch = list_data_collate([scan(0), scan(1)])
        batch.meta["window"] = torch.arange(3)
        dims = advised(refusal(split, batch, 1), "dims")[0]
        assert concatenate(split(batch, 1, dims=dims), dims=dims).meta["window"].tolist() == [
            0,
            1,
            2,
        ]

    def test_padding_is_refused_where_it_would_spoil_the_inversion(self):
        flip, scans = Flip(0), [MetaTensor(torch.arange(1.0, n + 1)[None, :, None]) for n in (2, 4)]
        flipped = [list_data_collate([flip(each)]) for each in scans]
        assert "SpatialPad" in refusal(concatenate, flipped, pad=0)
        assert concatenate([x.as_tensor() for x in flipped], pad=0)[0].sum() == 3
        prepare = Compose([flip, SpatialPad((4, 1))])
        joined = concatenate(list_data_collate([prepare(each)]) for each in scans)
        assert prepare.inverse(decollate_batch(joined)[0]).flatten().tolist() == [1, 2]

    def test_another_batch_dimension_is_refused(self):
        steps = [list_data_collate([scan(i)]) for i in range(2)]
        assert ".as_tensor()" in refusal(concatenate, steps, dims={"": 1})
        assert concatenate([x.as_tensor() for x in steps], dims={"": 1}).shape[:2] == (1, 2)

    def test_padding_and_headers_that_differ(self):
        batches = [scan(0, 1, a=1, b=1), scan(1, 2, b=0.5, c=1)]
        for each in batches:
            each.applied_operations.clear()
        joined = concatenate((list_data_collate([each]) for each in batches), pad=-1)
        assert joined.as_tensor()[:, 0, 0, 0].tolist() == [[0, -1], [1, 1]]
        assert (joined.meta["b"].tolist(), {"a", "c"} & set(joined.meta)) == ([1, 0.5], set())

    def test_a_loss_is_a_plain_tensor_and_gradients_flow(self):
        w = torch.ones((), requires_grad=True)
        batches = [list_data_collate([scan(i)]) * w for i in (1, 2)]
        joined = concatenate({"y": y, "loss": DiceLoss()(y, y)} for y in batches)
        assert (type(joined["loss"]), joined["loss"].shape) == (torch.Tensor, (2,))
        joined["y"].sum().backward()
        assert w.grad == 24

    def test_rows_that_are_no_samples(self):
        flat = list_data_collate([scan(0), scan(1)]).flatten()
        with pytest.raises(ValueError, match=r"^y is a MetaTensor with 16 rows.*as_tensor\(\)"):
            concatenate([{"y": flat}] * 2)
        assert concatenate([flat.as_tensor()] * 2).sum() == 16
        with pytest.raises(ValueError, match="type Tensor in batch 1, but MetaTensor"):
            concatenate([flat, flat.as_tensor()])
