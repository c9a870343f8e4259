"""A file for each kind of layer: its maths, its step and its recipe. `_rules` lists them."""

from modelkit._stored import old_names

__getattr__ = old_names(__name__)
