"""The last step of a load: write the values, and put the model back if that fails."""
