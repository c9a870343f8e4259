"""Checkpoints: a model's weights under its bare names, saved and loaded whole."""
