"""The public names and their signatures. Once released, none may go or change."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest

import modelkit
from modelkit import amp
from modelkit.adapters.monai import OutputInferer

MEMBERS = "(module, prefix='', *, recurse=True, remove_duplicate=True, unwrap=False)"
QUERY = "(module, *, kind='compute', default=Ellipsis)"
LOAD = "(module, source, *, rename=None, strict=True, select=None, ignore=())"
OPTIMIZE = "(model, *, float32=(), recompute=False, functional=(), fused=False)"
API = {
    "modelkit": {
        "CheckpointError": "(message, report=None)",
        "LoadReport": None,
        "ModelOutput": None,
        "batch_size": "(data, *, per_sample=(), dims=None)",
        "concatenate": "(batches, *, pad=None, per_sample=(), dims=None)",
        "gather": "(data, *, index=None, pad=None, per_sample=(), dims=None, group=None)",
        "load_state_dict": LOAD,
        "map_tensors": "(fn, data)",
        "module_device": QUERY,
        "module_dtype": QUERY,
        "move_to": "(data, target, *, dtype=None, keep_dtype=(), non_blocking=False)",
        "named_buffers": MEMBERS,
        "named_modules": "(module, prefix='', *, remove_duplicate=True, unwrap=False)",
        "named_parameters": MEMBERS,
        "named_tensors": "(data)",
        "register_wrapper": "(cls, attribute)",
        "split": "(data, size, *, per_sample=(), dims=None)",
        "state_dict": "(module)",
        "take": "(data, rows, *, per_sample=(), dims=None)",
        "tied_parameters": "(module)",
        "unwrap": "(module)",
    },
    "modelkit.amp": {
        "AuditReport": None,
        "Upcast": None,
        "audit": "(model, args=(), kwargs=None, *, dtype=torch.float16, simulate=None)",
        "cast": "(model, dtype, *, float32=())",
        "find_nonfinite": "(model)",
        "optimize": OPTIMIZE,
        "restore": "(model)",
    },
    "modelkit.adapters.diffusers": {"optimize": OPTIMIZE, "patch": "()", "unpatch": "()"},
    "modelkit.adapters.monai": {
        "OutputInferer": "(inferer)",
        "decollate": "(output)",
        "decollate_outputs": "(engine)",
        "load_state_dict": LOAD,
        "optimize": OPTIMIZE[:-1] + ", upcast_embeddings=False, upcast_attention=False)",
    },
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


@pytest.mark.parametrize("name", API)
def test_names_and_signatures(name):
    module = importlib.import_module(name)
    public = {name for name in dir(module) if not name.startswith("_")} - {"amp", "adapters"}
    assert sorted(public) == module.__all__ == list(API[name])
    for member, expected in API[name].items():
        value = getattr(module, member)
        assert value.__doc__
        assert expected in (None, expected and signature(value))
        # A pickle names a class by this path.
        assert not isinstance(value, type) or value.__module__ == name


CALLS = [(name, member) for name in API for member in API[name] if API[name][member]]


@pytest.mark.parametrize(("name", "member"), CALLS)
def test_the_reference_describes_each_argument_and_result(name, member):
    value = getattr(importlib.import_module(name), member)
    text, shape = inspect.getdoc(value), inspect.signature(value)
    arguments = text.partition("\nArgs:\n")[2].partition("\n\n")[0]
    assert re.findall(r"^    (\w+):", arguments, re.M) == list(shape.parameters)
    assert shape.return_annotation is None or re.search(r"\n(Returns|Yields):\n", text)
    reference = Path(__file__).parent.parent / "docs" / "reference.md"
    assert f"::: {name}.{member}\n" in reference.read_text()


def test_members():
    def fields(cls):
        return " ".join(field.name for field in dataclasses.fields(cls))

    output = modelkit.ModelOutput
    assert {name for name in set(dir(output)) - set(dir(dict)) if name[0] != "_"} == {
        "cpu",
        "detach",
        "from_dict",
        "to",
        "to_tuple",
    }
    assert (signature(output.from_dict), signature(output.to_tuple)) == ("(mapping, /)", "(self)")
    assert signature(OutputInferer.__call__) == "(self, inputs, network, *args, **kwargs)"
    assert (
        fields(modelkit.LoadReport)
        == "missing_keys unexpected_keys mismatched_keys colliding_keys ignored_keys"
    )
    assert fields(amp.Upcast) == "op module_type modules"
    assert fields(amp.AuditReport) == (
        "model dtype device simulated saved_bytes weight_bytes saved_bytes_by_module "
        "weight_bytes_by_module upcasts advice advised_bytes module_types alternatives notes"
    )
