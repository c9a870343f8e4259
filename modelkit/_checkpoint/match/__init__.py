"""The second step of a load: the keys of the source become those of the model."""
