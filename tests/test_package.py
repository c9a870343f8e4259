import subprocess
import sys
from importlib import metadata, resources

import modelkit

PROBE = """
import sys, torch, typing_extensions
from torch.utils import _pytree

def snapshot():
    owners = torch, torch.Tensor, torch.nn.Module, torch.nn.DataParallel, torch.nn.functional
    return (
        [{name: id(value) for name, value in vars(owner).items()} for owner in owners],
        set(_pytree.SUPPORTED_NODES),
        set(torch.serialization.get_safe_globals()),
    )

modules, before = set(sys.modules), snapshot()
import modelkit
assert snapshot() == before

class Out(modelkit.ModelOutput):
    sample: int

model = torch.nn.Linear(1, 1)
Out(1), modelkit.module_dtype(modelkit.unwrap(model))
list(modelkit.named_modules(model, unwrap=True)), modelkit.tied_parameters(model)
modelkit.load_state_dict(model, modelkit.move_to(modelkit.state_dict(model), model))
assert set(torch.serialization.get_safe_globals()) == before[2]
assert "torch._dynamo" not in sys.modules
packages = {name.partition(".")[0] for name in set(sys.modules) - modules}
print(*sorted(packages - sys.stdlib_module_names))
"""


def test_import_and_use_load_nothing_else_and_patch_nothing():
    result = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True)
    assert result.stdout.split() == ["modelkit"], result.stderr


def test_public_names():
    public = [name for name in dir(modelkit) if not name.startswith("_")]
    public = [name for name in public if name not in ("amp", "adapters")]
    assert public == modelkit.__all__
    assert public == [
        "CheckpointError",
        "LoadReport",
        "ModelOutput",
        "load_state_dict",
        "map_tensors",
        "module_device",
        "module_dtype",
        "move_to",
        "named_buffers",
        "named_modules",
        "named_parameters",
        "register_wrapper",
        "state_dict",
        "tied_parameters",
        "unwrap",
    ]


def test_distribution():
    required = [line for line in metadata.requires("torch-modelkit") if "extra" not in line]
    assert [line.partition(">")[0] for line in required] == ["torch", "typing-extensions"]
    assert resources.files("modelkit").joinpath("py.typed").is_file()
