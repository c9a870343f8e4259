"""Say which extra to install when an adapter's framework is missing."""

import importlib


def require(extra: str, *packages: str) -> None:
    for package in packages:
        try:
            importlib.import_module(package)
        except ModuleNotFoundError as error:
            if error.name != package:
                raise
            raise ModuleNotFoundError(
                f"modelkit.adapters.{extra} needs {package}, which is not installed. Install "
                f"modelkit with its {extra} extra, torch-modelkit[{extra}].",
                name=package,
            ) from error
