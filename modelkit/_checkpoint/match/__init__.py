"""Step 2, rename: the keys of the source become those of the model."""
