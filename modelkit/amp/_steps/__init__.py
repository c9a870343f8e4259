"""Running a module's steps, and the steps that `float32=` and `functional=` ask for."""
