"""Step 3, check: decide which value goes where, and refuse what does not fit. Nothing changes."""
