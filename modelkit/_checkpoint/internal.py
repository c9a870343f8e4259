"""All that an adapter may use of the checkpoint code."""

from modelkit._checkpoint.load import load
from modelkit._checkpoint.match.layouts.monai import convert as convert_monai
from modelkit._checkpoint.report import LoadReport

__all__ = ["LoadReport", "convert_monai", "load"]
