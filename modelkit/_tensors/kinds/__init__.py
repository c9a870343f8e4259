"""Each kind of container: how it is taken apart and rebuilt, and where its samples lie."""
