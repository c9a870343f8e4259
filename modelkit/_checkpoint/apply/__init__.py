"""Step 4, copy: write the values into the model, all of them or none."""
