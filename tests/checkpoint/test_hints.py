"""A hint that is followed gives the original weights or an error."""

import random

import pytest
import torch
from torch import nn

from modelkit import CheckpointError, load_state_dict
from tests.checkpoint.models import advised, assert_same, linears, refused


def test_layers_of_one_shape_are_listed_and_not_paired():
    source, model = linears("wv", "wk", "wq"), linears("q_proj", "k_proj", "v_proj")
    listing = "wv, wk, wq in the source; q_proj, k_proj, v_proj in the model"
    with refused(model, f"(?s)cannot tell.*{listing}") as caught:
        load_state_dict(model, source.state_dict())
    assert not advised(caught.value, "rename")
    load_state_dict(model, source.state_dict(), rename={f"w{n}": f"{n}_proj" for n in "qkv"})
    assert_same(model.q_proj.state_dict(), source.wq.state_dict())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["norm1", "norm2", "norm3"], ["norm1", "norm_cross_attn", "norm2"]),
        (["p.a", "p.b", "q.a", "q.b"], ["q.a", "q.b", "r.a", "r.b"]),
        (["x.lora_down", "x.lora_up"], ["x.lora_A", "x.lora_B"]),
        (["a.0", "b.0"], ["c.0", "d.0"]),
    ],
)
def test_no_rule_where_another_reading_is_possible(old, new):
    with refused(model := linears(*new), "cannot tell") as caught:
        load_state_dict(model, linears(*old).state_dict())
    assert not advised(caught.value, "rename")


def follow(model, source):
    """Load, and take each hint. The options that worked, or None if it ends in an error."""
    options = {}
    for _ in range(3):
        try:
            load_state_dict(model, source, **options)
        except CheckpointError as error:
            options |= {n: found[0] for n in ("rename", "select") if (found := advised(error, n))}
        else:
            return options
    return None


def test_one_rule_for_all_blocks():
    def build(root, first, second):
        def block():
            return nn.ModuleDict({first: nn.Linear(2, 3), second: nn.Linear(3, 2)})

        blocks = nn.ModuleList(block() for _ in range(8))
        return nn.ModuleDict({root: nn.ModuleDict({"blocks": blocks, "norm": nn.LayerNorm(2)})})

    trained, model = build("old", "linear1", "linear2"), build("new", "fc1", "fc2")
    rename = follow(model, trained.state_dict())["rename"]
    assert rename == {"old": "new", "*.linear1": "*.fc1", "*.linear2": "*.fc2"}
    assert torch.equal(model.new.blocks[5].fc2.weight, trained.old.blocks[5].linear2.weight)


def test_many_layers_that_each_have_a_shape_of_their_own():
    trained, model = (
        nn.ModuleDict({f"{name}{size}": nn.Linear(size, size) for size in range(1, 40)})
        for name in "ab"
    )
    assert len(follow(model, trained.state_dict())["rename"]) == 39
    assert torch.equal(model.b39.weight, trained.a39.weight)


def test_a_prefix_with_other_keys_beside_it_is_selected():
    trained, model = linears("net.a", "net.b", "loss.c"), linears("a", "b")
    assert follow(model, {"state_dict": trained.state_dict()}) == {"select": "state_dict.net"}
    assert_same(model.state_dict(), trained.net.state_dict())


def test_a_prefix_is_found_although_the_head_differs():
    model = linears("a", "b", "c")
    source = linears("net.a", "net.b").state_dict() | linears("net.c", width=5).state_dict()
    with refused(model, "Try rename") as caught:
        load_state_dict(model, source)
    assert advised(caught.value, "rename") == [{"net": ""}]


def random_pair(rng):
    """The old and the new name of each layer, and its shape.

    A name that both sides have in one place means one layer, or is part of a chain of renamings.
    Layers that merely trade names leave no trace for any loader.
    """
    fresh = (f"n{number}" for number in rng.sample(range(10**6), 1000))

    def tree(depth):
        names = rng.sample("abcdef", rng.randint(1, 4))
        new = [next(fresh) if rng.random() < 0.3 else name for name in names]
        if len(names) > 1 and new[1] != names[1] and rng.random() < 0.5:
            new[0] = names[1]
        for pair in zip(names, new, strict=True):
            if depth and rng.random() < 0.5:
                yield from (((pair[0], *a), (pair[1], *b), s) for a, b, s in tree(depth - 1))
            else:
                yield pair[:1], pair[1:], (rng.randint(1, 3), rng.randint(1, 2))

    before, after = (tuple(next(fresh) for _ in range(rng.choice([0, 0, 1, 2]))) for _ in "ab")
    return [((*before, *old), (*after, *new), shape) for old, new, shape in tree(2)]


def build(layers):
    root = nn.Module()
    for (*parents, name), shape in layers:
        module = root
        for parent in parents:
            if parent not in module._modules:
                module.add_module(parent, nn.Module())
            module = module._modules[parent]
        module.add_module(name, nn.Linear(*shape))
    return root


@pytest.mark.slow
def test_random_models_renamings_and_key_orders():
    followed = 0
    for seed in range(1500):
        layers = random_pair(rng := random.Random(seed))
        trained = build((old, shape) for old, _, shape in layers)
        model = build((new, shape) for _, new, shape in rng.sample(layers, len(layers)))
        items = list(trained.state_dict().items())
        options = follow(model, dict(rng.sample(items, len(items))))
        followed += bool(options)
        for old, new, _ in layers if options else ():
            weights = (
                m.get_submodule(".".join(n)).weight for m, n in ((trained, old), (model, new))
            )
            assert torch.equal(*weights), (seed, options)
    assert followed > 500
