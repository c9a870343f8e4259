"""Stop at the first op that makes a NaN or an infinity."""
