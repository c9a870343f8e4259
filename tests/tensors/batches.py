"""Random batches of any nesting, as a function from the samples' numbers to the batch."""

from collections import ChainMap, OrderedDict, UserDict, UserList, deque, namedtuple
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import numpy as np
import torch

from tests.samples import Optionals
from tests.tensors.records import RECORDS

Point = namedtuple("Point", "x label")
CONSTANTS = [None, "text", True, {0: "cat"}, torch.Size([2, 2]), torch.float16, Path("data")]
LEAVES = [
    lambda ids: torch.tensor(ids, dtype=torch.int64),
    lambda ids: torch.tensor(ids, dtype=torch.bfloat16)[:, None].expand(-1, 3),
    lambda ids: torch.tensor(ids, dtype=torch.int64) % 2 == 0,
    lambda ids: np.array(ids, dtype="float32")[:, None],
    lambda ids: [f"{i}.png" for i in ids],
    lambda ids: tuple(Path(f"{i}.png") for i in ids),
    lambda ids: [{"id": i, "tags": ["a"] * (i + 9)} for i in ids],
    lambda ids: UserList(None if i % 2 else str(i) for i in ids),
    *(lambda _, value=value: value for value in CONSTANTS),
]
MAPPINGS = [dict, OrderedDict, UserDict, ChainMap, MappingProxyType, Optionals]
ROWS = [list, tuple, UserList, deque, lambda items: Point(items[1], items[2])]
HOLDERS = [*RECORDS.values(), lambda x: SimpleNamespace(x=x)]


def maker(random, mappings=MAPPINGS):
    """A function that makes the batch of any list of up to eight ids. `random` picks its layout."""

    def pick(depth):
        kind = random.randrange(4) if depth else 0
        if kind == 0:
            return random.choice(LEAVES)
        inner = pick(depth - 1)
        if kind == 1:
            cls, other = random.choice(mappings), pick(depth - 1)
            return lambda ids: cls({"a": inner(ids), "b": other(ids)})
        if kind == 2:
            cls = random.choice(ROWS)
            # Items of different kinds are fields. No leaf is a float64 tensor.
            return lambda ids: cls([LEAVES[0](ids).double(), inner(ids), "end"])
        cls = random.choice(HOLDERS)
        return lambda ids: cls(inner(ids))

    inner = pick(3)

    def make(ids):
        ids = list(ids)
        return {"id": LEAVES[0](ids), "data": inner(ids)}

    return make
