"""Convert checkpoints that a library saves with other keys or shapes than its models have.

Start with `conversion.py`, which defines a converter, and `torch_layers.py`, the smallest one. Then
read any of:

- `diffusers.py` and `transformers.py`: read keys as their `from_pretrained` does.
- `peft.py`: load base weights or an adapter into a PEFT model. `peft_config.py` compares adapters'
  configs, and `peft_base.py` checks whether an adapter depends on the base weights.
- `monai.py`: convert older MONAI layouts, for the MONAI adapter.

`match/model.py` lists the converters in the order in which they run.
"""
