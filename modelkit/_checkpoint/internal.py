"""All that an adapter may use of the checkpoint code."""

from modelkit._checkpoint.load import load
from modelkit._checkpoint.match.layouts.conversion import Conversion, Layout
from modelkit._checkpoint.memory import is_same
from modelkit._checkpoint.report import LoadReport

__all__ = ["Conversion", "Layout", "LoadReport", "is_same", "load"]
