"""ModelOutput: its class definition, construction, storage and pytree registration."""
