"""One package for each framework. Importing one changes nothing in that framework."""
