"""The one way into a user's containers: which objects are opened, and as what."""

from collections import UserList, deque
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.nn.utils.rnn import PackedSequence

from modelkit._modules.classes import is_a
from modelkit._tensors.kinds import (
    caches,
    containers,
    distributions,
    graphs,
    hugging_face,
    mappings,
    metatensors,
    records,
    tensordicts,
    vision,
)
from modelkit._tensors.kinds.containers import ATOMS, Container, Opener
from modelkit._torch.graphs import pytree_node


def _of(*classes: type) -> Callable[[Any], bool]:
    return lambda data: isinstance(data, classes)


def _named(package: str, *names: str) -> Callable[[Any], bool]:
    return lambda data: is_a(data, package, *names)


def _whole(data: Any) -> None:
    """The row of an object that is passed on as it is."""


def _pytree_or_whole(data: Any) -> Container | None:
    # This cannot be a row of KINDS, whose result is cached for each class. A class may be
    # registered with pytree after it was first seen.
    return None if pytree_node(type(data)) is None else records.PytreeContainer(data)


# (test, opener). The first test that passes decides. A test may depend on the class alone.
KINDS: tuple[tuple[Callable[[Any], bool], Opener], ...] = (
    (_of(type, nn.Module, torch.Size), _whole),
    # Only calls that cut or join samples open a tensor.
    (metatensors.is_meta_tensor, metatensors.MetaTensorContainer),
    (_named("torchvision", "TVTensor"), vision.TVTensorContainer),
    (_of(Tensor), _whole),
    (lambda data: hasattr(type(data), "__modelkit_options__"), containers.OutputContainer),
    (hugging_face.is_beam_output, hugging_face.BeamContainer),
    (_named("transformers", "ModelOutput"), hugging_face.ModelOutputContainer),
    (_named("diffusers", "BaseOutput"), hugging_face.ModelOutputContainer),
    (_of(dict), containers.DictContainer),
    (_of(PackedSequence), containers.PackedContainer),
    (_of(list, tuple, deque, set, frozenset), containers.SequenceContainer),
    (_of(UserList), mappings.open_user_list),
    (_of(Distribution), distributions.DistributionContainer),
    (_of(Transform), distributions.TransformContainer),
    (_of(SimpleNamespace), Container),
    (distributions.is_distribution, distributions.LatentContainer),
    # Reading an OmegaConf value resolves it, and raises if it is still to be filled in.
    (_named("omegaconf"), _whole),
    (tensordicts.is_non_tensor, _whole),
    (tensordicts.is_lazy_stack, tensordicts.LazyStackContainer),
    (_named("tensordict", "TensorDictBase"), tensordicts.TensorDictContainer),
    (
        _named("transformers", "BatchEncoding", "BatchFeature"),
        lambda data: hugging_face.open_encoding(data, open_container),
    ),
    (_named("torch_geometric", "BaseData"), graphs.GraphContainer),
    (_of(Mapping), lambda data: mappings.open_mapping(data, open_container)),
    (tensordicts.is_tensorclass, tensordicts.open_tensorclass),
    (lambda data: is_dataclass(type(data)), Container),
    (caches.is_cache, caches.CacheContainer),
    (_named("torchvision", "ImageList"), vision.ImageListContainer),
    (lambda data: hasattr(type(data), "__attrs_attrs__"), records.RecordContainer),
    (_named("pydantic", "BaseModel"), records.PydanticContainer),
    # Its mask function may index the whole batch, so its tensors alone do not describe it.
    (_named("torch", "BlockMask"), _whole),
)
_row_of_class: dict[type, Opener] = {}


def open_container(data: Any) -> Container | None:
    """Take `data` apart, or return None for an object that is passed on whole."""
    cls = type(data)
    if cls in ATOMS:
        return None
    if torch.compiler.is_compiling():
        return _find_row(data)(data)
    opener = _row_of_class.get(cls)
    if opener is None:
        if len(_row_of_class) > 1000:  # Classes that are made on the fly must not pile up.
            _row_of_class.clear()
        opener = _row_of_class[cls] = _find_row(data)
    return opener(data)


def _find_row(data: Any) -> Opener:
    for test, opener in KINDS:
        if test(data):
            return opener
    return _pytree_or_whole
