"""A file for each kind of layer: its maths, its step and its recipe. `_rules` lists them."""
