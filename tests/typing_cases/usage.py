"""Read by mypy and pyright, never run. Exactly the lines marked `rejected` must be errors."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import assert_type

from modelkit import (
    ModelOutput,
    batch_size,
    concatenate,
    gather,
    load_state_dict,
    module_device,
    module_dtype,
    move_to,
    named_parameters,
    named_tensors,
    split,
    state_dict,
    take,
    tied_parameters,
)


class Bare(ModelOutput):
    sample: Tensor
    loss: Tensor | None = None
    names: list[str] = field(default_factory=list[str], kw_only=True)


@dataclass
class Decorated(Bare):
    step: int = 0


class ByKeyword(ModelOutput, kw_only=True):
    step: int


class Declared(ModelOutput, per_sample="boxes", dims={"h": 1}, pad={"h": 0}, keep_dtype=["h"]):
    boxes: list[Tensor]
    h: Tensor


def outputs(x: Tensor) -> None:
    out = Bare(sample=x, names=["a"])
    assert_type(out.sample, Tensor)
    assert_type(out.loss, Tensor | None)
    assert_type(Decorated(x, step=1).step, int)
    assert_type(Decorated.from_dict({"sample": x}), Decorated)
    assert_type(replace(out, loss=x), Bare)
    assert_type(out.copy(), Bare)
    assert_type(out | {"loss": x}, Bare)
    assert_type(out[1:], tuple[Any, ...])
    assert_type(out[0], Any)
    out.loss = x

    Bare()  # rejected
    Bare(sample=1)  # rejected
    Bare(sample=x, typo=x)  # rejected
    Bare(x, x, ["a"])  # rejected
    Bare({"sample": x})  # rejected
    Decorated(x, step="one")  # rejected
    ByKeyword(1)  # rejected
    out.loss = "text"  # rejected
    out.typo = x  # rejected
    print(out.other_typo)  # rejected


def batches(outputs: list[Bare]) -> None:
    joined = concatenate((out for out in outputs), pad=-100, per_sample=["names"])
    assert_type(joined, Bare)
    assert_type(split(joined, 2, per_sample="names"), list[Bare])
    assert_type(take(joined, [0], dims={"state": 1, "size": None}), Bare)
    assert_type(batch_size(take(joined, slice(2))), int)
    assert_type(gather(joined, index="id", pad={"labels": -100}), Bare)
    assert_type(gather(joined if outputs else None), Bare)
    assert_type(dict(named_tensors(joined)), dict[str, Tensor])

    concatenate(outputs, -100)  # rejected
    split(joined, 0.5)  # rejected
    split(joined, 2, dims=1)  # rejected


def modules(model: nn.Module) -> None:
    assert_type(module_dtype(model), torch.dtype)
    assert_type(module_dtype(model, default=None), torch.dtype | None)
    assert_type(module_device(model, kind="storage"), torch.device)
    torch.optim.SGD(named_parameters(model), lr=0.1)

    assert_type(move_to(Bare(sample=torch.ones(1)), model), Bare)
    assert_type(tied_parameters(model), list[list[str]])
    report = load_state_dict(model, state_dict(model), rename={"a": "b"})
    assert_type(report.missing_keys, list[str])

    module_dtype(model, kind="input")  # rejected
    move_to([], model, torch.float16)  # rejected
    load_state_dict(model, model)  # rejected
