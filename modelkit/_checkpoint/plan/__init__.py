"""The third step of a load: every check, refusal and hint. Nothing has changed yet."""
