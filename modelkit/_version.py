"""The installed version. Reading the metadata takes longer than importing modelkit does."""

from importlib import metadata

__version__ = metadata.version("torch-modelkit")
