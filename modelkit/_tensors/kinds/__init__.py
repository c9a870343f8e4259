"""Take each kind of container apart, rebuild it, and say which of its values hold samples.

Start with `containers.py`, which has the `Container` interface and Python's own containers. Then
read `table.py`, whose `open_container` picks the `Container` class for an object.

Each other file covers one family of types, and can be read when needed: `mappings.py`, `records.py`
(attrs, pydantic, pytree), `distributions.py`, `hugging_face.py`, `caches.py` (transformers'
caches), `tensordicts.py`, `metatensors.py` (MONAI), `graphs.py` (PyG) and `vision.py`
(torchvision).
"""
