"""`audit` and `find_nonfinite`, and what both need: module tracking, and code to advise."""
