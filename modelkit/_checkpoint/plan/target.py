"""What the checks need to know of a model: its ties, its buffers and its own loading code."""

from modelkit._checkpoint.match.model import LoadOptions, ModelSide
from modelkit._checkpoint.plan.loaders import Loaders
from modelkit._checkpoint.plan.ties import aliases, overlaps
from modelkit._checkpoint.read.source import Source
from modelkit._checkpoint.save import State
from modelkit._modules.walk import own_buffers


class Target(ModelSide):
    def __init__(self, state: State, source: Source, options: LoadOptions) -> None:
        super().__init__(state, source, options)
        self.loaders = Loaders(state)
        self.buffers = {
            f"{path}.{name}" if path else name
            for path, module in state.modules
            for name, _ in own_buffers(module)
        }
        self.weights = {names[0]: names for names in aliases(self.values)}
        """The first name of each weight -> all of its names."""
        self.overlaps = overlaps({name: self.values[name] for name in self.weights})
