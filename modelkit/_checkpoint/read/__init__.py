"""Step 1, read: a file, an index of shards or a folder becomes one mapping."""
