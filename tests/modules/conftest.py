import functools

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def data_parallel(module):
    # Given a GPU, DataParallel would move the module to it. These tests place it themselves.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        return nn.DataParallel(module)


WRAPPERS = {
    "dp": data_parallel,
    "ddp": DistributedDataParallel,
    "compile": functools.partial(torch.compile, backend="eager"),
}
NESTINGS = [*WRAPPERS, "compile(ddp)", "ddp(compile)", "compile(dp)", "dp(compile(dp))"]


@pytest.fixture(params=NESTINGS)
def wrap(request, process_group):
    """Each wrapper, and several nestings of them."""

    def apply(module):
        for name in reversed(request.param.rstrip(")").split("(")):
            module = WRAPPERS[name](module)
        return module

    return apply
