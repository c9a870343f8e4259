"""PyG's graphs. Only a `Batch` of them can be cut and joined, which its own methods do."""

import copy
from collections.abc import Sequence
from typing import Any

from modelkit._modules.classes import is_a
from modelkit._tensors.equality import same_data
from modelkit._tensors.kinds.containers import Container, Holds, Values


class GraphContainer(Container):
    """A `Data` or `HeteroData`. Its keys are a node or edge type, if it has any, and a name."""

    has_identity = True

    def __init__(self, data: Any) -> None:
        self.data, self.items, self.attributes = data, {}, {}
        self.is_batch = is_a(data, "torch_geometric", "Batch")
        self.holds_one_sample = not self.is_batch
        for store in data.stores:
            for name, value in store.items():
                self.items[_type_of(store), name] = value

    def rebuild(self, items: Values, attributes: Values) -> Any:
        if () in items:
            return self._collated(items[()])
        new = copy.copy(self.data)
        for store in new.stores:
            for name in list(store.keys()):
                store[name] = items[_type_of(store), name]
        return new

    def prepare(self, name: str, batches: Sequence[Any], cuts: bool) -> None:
        """Replace each batch's items with the list of its graphs."""
        if not self.is_batch:
            raise ValueError(
                f"{name} is a single graph, whose rows are nodes and edges. Make a batch with "
                "Batch.from_data_list, or keep the graphs in a list."
            )
        # PyG's follow_batch option has added these keys.
        names = {key for _, key in self.items}
        self.followed = [key for key in names if {f"{key}_batch", f"{key}_ptr"} <= names]
        for batch in batches:
            # PyG cuts by what it noted when it made the batch, and drops what was added since.
            try:
                graphs = batch.data.to_data_list()
                again = GraphContainer(self._collated(graphs)).items
            except (RuntimeError, KeyError, IndexError):
                again = {}
            if not (again and same_data(again, batch.items, lambda _: None)):
                raise ValueError(
                    f"{name} is a {type(self.data).__name__} that has gained an attribute or "
                    "changed size since Batch.from_data_list made it, so PyG cannot take it "
                    "apart. Keep such values in fields of their own, beside the graphs."
                )
            batch.items = {(): graphs}

    def holds(self, key: Any, value: Any) -> Holds:
        return Holds.SAMPLES

    def _collated(self, graphs: list[Any]) -> Any:
        if not graphs:
            raise ValueError("PyG has no Batch without graphs. Take at least one sample.")
        # The class of a batch is made from PyG's Batch and the class of its graphs.
        (batch,) = (cls for cls in type(self.data).__mro__ if "from_data_list" in vars(cls))
        return batch.from_data_list(graphs, follow_batch=self.followed)  # type: ignore[attr-defined]


def _type_of(store: Any) -> Any:
    """The node or edge type that a store is for. A graph's own store has none."""
    return store._key or ()
