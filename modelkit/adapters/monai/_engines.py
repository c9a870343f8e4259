"""Keep a `ModelOutput` whole through the decollation of MONAI's trainers and evaluators."""

from collections.abc import Callable, Mapping
from typing import Any

from monai.data import MetaTensor, decollate_batch
from monai.engines import IterationEvents, Workflow
from monai.inferers import PatchInferer, SlidingWindowInferer

from modelkit._modules.classes import is_a
from modelkit._output.base import ModelOutput
from modelkit._stored import old_names
from modelkit._tensors import map_arguments
from modelkit._tensors.kinds.table import open_container
from modelkit._tensors.walk import leaves
from modelkit.adapters.monai._decollation import Samples, split_samples
from modelkit.adapters.monai._inference import OutputInferer, with_metadata
from modelkit.adapters.monai._sample import with_field_keys


def decollate_outputs(engine: Workflow) -> None:
    """Make a trainer or evaluator give each sample its own `ModelOutput`, before post-processing.

    Each field is also a key of the sample, such as "pred.logits", for MONAI's dictionary transforms
    and `from_engine`. What a transform writes to that key goes into the output when the
    post-processing ends. One post-processing may change "pred" or its fields' keys, but not both:
    that is a `ValueError`, since neither transform would see the other's result.

    Outputs are split as `decollate` splits them, even with `decollate=False`, and everything else
    as MONAI splits it. A sliding-window or patch inferer is wrapped in `OutputInferer`, so the
    original is `engine.inferer.inferer`. With `compile=True`, the network stays compiled and still
    gets a plain tensor, but `engine.compile` becomes False.

    Args:
        engine: A MONAI trainer or evaluator that was built as usual. It is changed in place.

    Raises:
        TypeError: `engine` is no MONAI workflow.
        ValueError: It has a `DecollateBatch` handler, which would split the samples again.

    Examples:
        >>> import torch
        >>> from monai.engines import SupervisedEvaluator
        >>> from monai.transforms import AsDiscreted
        >>> class Out(ModelOutput):
        ...     logits: torch.Tensor
        >>> class Net(torch.nn.Module):
        ...     def forward(self, x):
        ...         return Out(logits=x)
        >>> batches = [{"image": torch.tensor([[0.1, 0.9], [0.8, 0.2]])}]
        >>> argmax = AsDiscreted("pred.logits", argmax=True)
        >>> evaluator = SupervisedEvaluator("cpu", batches, Net(), postprocessing=argmax)
        >>> decollate_outputs(evaluator)
        >>> evaluator.logger.disabled = True
        >>> evaluator.run()
        >>> [sample["pred"].logits.item() for sample in evaluator.state.output]
        [1.0, 0.0]
    """
    if not isinstance(engine, Workflow):
        raise TypeError(
            f"Expected one of MONAI's trainers or evaluators, but got {type(engine).__name__}. "
            "To split one output, call decollate(output)."
        )
    # ignite has no public way to list handlers, or to put one ahead of the post-processing.
    handlers = engine._event_handlers
    attached = [entry[0] for entries in handlers.values() for entry in entries]
    if any(is_a(handler, "monai", "DecollateBatch") for handler in attached):
        raise ValueError(
            "The engine has a DecollateBatch handler, which would split the samples again. "
            "Remove it: decollate_outputs does its work."
        )
    event = IterationEvents.MODEL_COMPLETED
    others = [entry for entry in handlers[event] if not _is_decollation(entry[0])]
    engine.add_event_handler(event, _decollate_state)
    handlers[event] = [handlers[event][-1], *others]

    if isinstance(getattr(engine, "inferer", None), (SlidingWindowInferer, PatchInferer)):
        engine.inferer = OutputInferer(engine.inferer)
    if getattr(engine, "compile", False) is True:
        # The network stays compiled. The flag only makes the engine take the metadata off the
        # input and put it on the prediction, which it can do for nothing but a tensor.
        engine.compile, engine.inferer = False, _WithoutMetadata(engine.inferer)


def _is_decollation(handler: Any) -> bool:
    name_in_monai = "Workflow._register_decollate.<locals>._decollate_data"
    return handler is _decollate_state or getattr(handler, "__qualname__", None) == name_in_monai


def _decollate_state(engine: Workflow) -> None:
    """MONAI's own decollation, for everything but outputs."""
    batch, output = engine.state.batch, engine.state.output
    if isinstance(output, dict) and not isinstance(output, ModelOutput):
        output = _decollate_dict(output)
    elif _holds_an_output(output):
        output = split_samples(output, "output")
    elif isinstance(output, list):
        output = decollate_batch(output)
    engine.state.batch = decollate_batch(batch) if isinstance(batch, (list, dict)) else batch
    engine.state.output = output


def _decollate_dict(output: dict[Any, Any]) -> Any:
    ours = {key: value for key, value in output.items() if _holds_an_output(value)}
    if not ours:
        return decollate_batch(output)
    columns = {key: split_samples(value, str(key)) for key, value in ours.items()}
    sizes = {key: len(column) for key, column in columns.items() if isinstance(column, Samples)}
    # MONAI gets None in the place of an output, which keeps the order of the keys.
    samples = decollate_batch({**output, **dict.fromkeys(ours)})
    if not isinstance(samples, list):  # Nothing else has a batch dimension.
        if not sizes:
            return with_field_keys({**samples, **columns})
        samples = [dict(samples) for _ in range(max(sizes.values()))]
    for key, size in sizes.items():
        if size != len(samples):
            raise ValueError(
                f"{key} holds {size} samples, but the batch has {len(samples)}. Give each of its "
                "tensors the samples as its first dimension."
            )
    for index, sample in enumerate(samples):
        for key, column in columns.items():
            sample[key] = column[index] if key in sizes else _copied(column)
    return [with_field_keys(sample) for sample in samples]


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, ModelOutput) else value


def _holds_an_output(value: Any) -> bool:
    """Whether one lies in the mappings, lists and tuples that MONAI's decollation would enter."""

    def enter(part: Any) -> Any:
        is_entered = isinstance(part, (Mapping, list, tuple)) and not isinstance(part, ModelOutput)
        return open_container(part) if is_entered else None

    return any(isinstance(leaf, ModelOutput) for _, leaf in leaves(value, enter))


class _WithoutMetadata:
    """Runs an inferer on a plain tensor, and gives each batched result the input's metadata."""

    def __init__(self, inferer: Callable[..., Any]) -> None:
        self.inferer = inferer

    def __call__(self, inputs: Any, network: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(inputs, MetaTensor):
            return self.inferer(inputs, network, *args, **kwargs)
        result = self.inferer(inputs.as_tensor(), network, *args, **kwargs)
        return map_arguments(lambda tensor: with_metadata(tensor, inputs), result)


__getattr__ = old_names(__name__)
