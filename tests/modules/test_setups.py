import pytest
import torch

from modelkit import module_device, module_dtype
from tests.marks import needs_newer_compile
from tests.modules.setups import SETUPS

pytestmark = pytest.mark.usefixtures("process_group")


def answers(model):
    return tuple(
        query(model, kind=kind)
        for kind in ("compute", "storage")
        for query in (module_dtype, module_device)
    )


@pytest.mark.parametrize("name", SETUPS)
def test_the_answers_are_right_before_and_after_a_run(name):
    setup = SETUPS[name]
    model = setup.build()
    assert answers(model) == setup[1:5]
    if setup.run is not None:
        with torch.no_grad():
            setup.run(model, module_dtype(model), module_device(model))
        assert answers(model)[:2] == setup[1:3]


# torch.compile refuses these models themselves.
UNCOMPILABLE = "scripted", "traced", "frozen", "fsdp1_mixed_flat"
NEWER = "exported", "unflattened", "attribute_only", "cpu_offload_to_0", "cpu_offload_to_1"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[needs_newer_compile] if name.startswith(NEWER) else [])
        for name in SETUPS
        if not name.startswith(UNCOMPILABLE)
    ],
)
@pytest.mark.slow
def test_the_answers_are_the_same_under_compile(name):
    setup = SETUPS[name]
    model = setup.build()

    def ask(x):
        return x + 1, answers(model)

    assert torch.compile(ask, fullgraph=True, backend="eager")(torch.ones(1))[1] == setup[1:5]
