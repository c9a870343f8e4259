"""What a load skipped, and the error that says why a checkpoint does not fit."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class LoadReport:
    """What `load_state_dict` did not load. After a strict load, only `ignored_keys` has any."""

    __module__ = "modelkit"

    missing_keys: list[str] = field(default_factory=list)
    """The model's keys for which the source has nothing, or which its own code dropped."""
    unexpected_keys: list[str] = field(default_factory=list)
    """The source's keys for which the model has no place."""
    mismatched_keys: list[str] = field(default_factory=list)
    """The model's keys for which the source's value has the wrong shape or kind."""
    colliding_keys: list[str] = field(default_factory=list)
    """The model's keys for which the source has several values."""
    ignored_keys: list[str] = field(default_factory=list)
    """The keys of either side that `ignore`, the model's library or its own code passes over."""

    def __setstate__(self, state: dict[str, list[str]]) -> None:
        # A report that version 0.1 pickled has no ignored_keys.
        vars(self).update({"ignored_keys": [], **state})


class CheckpointError(RuntimeError):
    """A checkpoint cannot be taken, read or loaded.

    The model is as it was, unless the message begins by saying that it is not.

    Args:
        message: The cause and, where one is certain, the fix.
        report: The keys at fault, which are kept as the attribute `report`. None if the cause lies
            elsewhere, as in a broken file.
    """

    __module__ = "modelkit"

    def __init__(self, message: str, report: LoadReport | None = None) -> None:
        super().__init__(message)
        self.report = report
