"""Sources whose keys are not the model's own, because the model's library saves them otherwise."""
