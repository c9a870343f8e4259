import ast
import importlib
import re
import subprocess
import sys
from importlib import metadata, resources
from pathlib import Path

import pytest

import modelkit
from modelkit.adapters._extras import require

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
import modelkit, modelkit.amp
assert snapshot() == before

class Out(modelkit.ModelOutput):
    sample: int

model = torch.nn.Linear(1, 1)
Out(1), modelkit.module_dtype(modelkit.unwrap(model))
list(modelkit.named_modules(model, unwrap=True)), modelkit.tied_parameters(model)
modelkit.load_state_dict(model, modelkit.move_to(modelkit.state_dict(model), model))
modelkit.amp.optimize(torch.nn.LayerNorm(1))(torch.ones(1))
assert set(torch.serialization.get_safe_globals()) == before[2]
assert "torch._dynamo" not in sys.modules
packages = {name.partition(".")[0] for name in set(sys.modules) - modules}
print(*sorted(packages - sys.stdlib_module_names))
"""


ON_DEMAND_PROBE = """
import sys, torch
from modelkit import amp
from modelkit.adapters import diffusers, monai

def loaded(*parts):
    return [name for name in sys.modules if name.startswith(tuple(f"modelkit.{p}" for p in parts))]

model = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 1), torch.nn.GroupNorm(1, 2))
monai.load_state_dict(model, model.state_dict()), diffusers.patch
assert not loaded("amp._optimize", "amp._steps", "amp._cast", "amp._debug"), loaded("amp")
for supplier in amp, diffusers, monai:
    with torch.autocast("cpu"):
        supplier.optimize(model, recompute=True)(torch.ones(1, 2, 2)).sum().backward()
assert not loaded("amp._cast", "_torch.simulation"), loaded("")
amp.restore(amp.cast(model, torch.bfloat16, float32="1"))
assert not loaded("amp._debug", "amp._fused"), loaded("amp")
assert not loaded("_torch.kernels", "_torch.operators", "_torch.simulation"), loaded("_torch")
assert set(amp.__all__) <= set(dir(amp))
"""


@pytest.mark.slow
def test_no_diagnostic_or_kernel_is_loaded_until_it_is_asked_for():
    result = subprocess.run([sys.executable, "-c", ON_DEMAND_PROBE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_import_and_use_load_nothing_else_and_patch_nothing():
    result = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True)
    assert result.stdout.split() == ["modelkit"], result.stderr


LAZY_PROBE = """
import sys, modelkit
assert not {"modelkit.amp", "modelkit.adapters", "modelkit._checkpoint"} & sys.modules.keys()
assert set(modelkit.__all__) <= set(dir(modelkit)) and callable(modelkit.load_state_dict)
assert not hasattr(modelkit, "ampp") and not hasattr(modelkit.adapters, "timm")
assert callable(modelkit.amp.optimize)
assert not {"diffusers", "monai"} & sys.modules.keys()
assert callable(modelkit.adapters.diffusers.optimize) and callable(modelkit.adapters.monai.optimize)
"""


@pytest.mark.slow
def test_import_modelkit_is_enough_to_reach_every_name():
    result = subprocess.run([sys.executable, "-c", LAZY_PROBE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ["diffusers", "monai"])
def test_an_adapter_names_its_extra(name, monkeypatch):
    monkeypatch.delitem(sys.modules, f"modelkit.adapters.{name}", raising=False)
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf"torch-modelkit\[{name}\]"):
        importlib.import_module(f"modelkit.adapters.{name}")


def test_a_framework_that_is_installed_but_broken_keeps_its_own_error(tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("import something_absent")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=r"^No module named 'something_absent'"):
        require("broken", "broken")


ADAPTER_PROBE = """
import sys, torch
from diffusers.models import modeling_utils, upsampling
from diffusers.utils import BaseOutput
from monai.networks.blocks import SABlock

def snapshot():
    owners = BaseOutput, modeling_utils, modeling_utils.ModelMixin, upsampling.Upsample2D, SABlock
    # Python 3.14 caches a class's annotations in it when a subclass is defined.
    members = [{k: v for k, v in vars(o).items() if not k.startswith("__annot")} for o in owners]
    return members, modeling_utils.get_parameter_dtype.__code__

before = snapshot()
import modelkit.adapters.diffusers, modelkit.adapters.monai
assert snapshot() == before
"""


@pytest.mark.slow
def test_importing_an_adapter_changes_nothing():
    result = subprocess.run([sys.executable, "-c", ADAPTER_PROBE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


LAYERS = {
    "_lazy": 0,
    "_stored": 0,
    "_version": 0,
    "_torch": 0,
    "_modules": 1,
    "_tensors": 1,
    "_output": 2,
    "_checkpoint": 2,
    "amp": 2,
    "adapters": 3,
}


def test_imports_run_one_way():
    root = Path(modelkit.__file__).parent
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        part = path.relative_to(root).parts[0].removesuffix(".py")
        allowed = {"modelkit", "torch", "typing_extensions", "annotationlib"}
        allowed |= {*sys.stdlib_module_names, *({path.parent.name} if part == "adapters" else ())}
        allowed |= {"triton"} if path == root / "amp/_fused/kernels.py" else set()
        for package, inner in re.findall(r"^ *(?:from|import) (\w+)\.?(\w*)", source(path), re.M):
            assert package in allowed, path
            assert package != "modelkit" or LAYERS[inner] <= LAYERS[part], path


# The packages that adapters reach through one module -> that module.
INTERFACES = {"amp": "_internal", "_checkpoint": "internal"}
# Within amp: a part -> the parts that it must not import.
UNKNOWN_TO = {
    "_steps/forward.py": ("_layers", "_recompute", "_rules", "_optimize", "_debug"),
    "_recompute": ("_layers", "_rules", "_optimize", "_debug"),
    "_fused": ("_rules", "_optimize", "_debug"),
    "_layers": ("_fused", "_rules", "_optimize", "_debug"),
    "_rules.py": ("_optimize", "_debug"),
    "_optimize.py": ("_layers", "_debug"),
    "_debug": ("_layers",),
}


def imported(part):
    """Each file in a part of modelkit, with each dotted name that it imports."""
    place = Path(modelkit.__file__).parent / part
    paths = list(place.rglob("*.py")) if place.is_dir() else [place]
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                assert not getattr(node, "level", 0), path
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path, f"{prefix}{alias.name}.") for alias in node.names)


@pytest.mark.parametrize("package", INTERFACES)
def test_adapters_use_one_interface(package):
    used = [pair for pair in imported("adapters") if pair[1].startswith(f"modelkit.{package}.")]
    assert used
    for path, name in used:
        assert name.startswith(f"modelkit.{package}.{INTERFACES[package]}."), path


@pytest.mark.parametrize("part", UNKNOWN_TO)
def test_imports_within_amp_run_one_way(part):
    forbidden = tuple(f"modelkit.amp.{other}." for other in UNKNOWN_TO[part])
    for path, name in imported(f"amp/{part}"):
        assert not name.startswith(forbidden), path


def source(path):
    """Its import statements alone."""
    nodes = ast.walk(ast.parse(path.read_text()))
    return "\n".join(ast.unparse(n) for n in nodes if isinstance(n, (ast.Import, ast.ImportFrom)))


def test_distribution():
    assert modelkit.__version__ == metadata.version("torch-modelkit")
    required = [line for line in metadata.requires("torch-modelkit") if "extra" not in line]
    assert [line.partition(">")[0] for line in required] == ["torch", "typing-extensions"]
    assert resources.files("modelkit").joinpath("py.typed").is_file()


def test_private_parts_of_torch_stay_in_their_place():
    root = Path(modelkit.__file__).parent
    names = r"version|schema|cdata|saved_\w+|\w+_hooks|buffers|modules|parameters"
    private = rf"\btorch(\.\w+)*\._[a-zA-Z]|(?<!self)\._({names})\b"
    users = set()
    for path in root.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        code = [ast.unparse(n) for n in nodes if isinstance(n, (ast.Attribute, ast.ImportFrom))]
        if any(re.search(private, line) for line in code if not line.startswith("from modelkit")):
            users.add(path.parent.name)
    assert users == {"_torch"}
