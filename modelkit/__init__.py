"""Model outputs, dtypes, devices and parameter names for PyTorch training loops."""

from modelkit._output.base import ModelOutput

__all__ = ["ModelOutput"]
