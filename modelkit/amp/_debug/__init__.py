"""The two diagnostics, and the op tracking that they share."""
