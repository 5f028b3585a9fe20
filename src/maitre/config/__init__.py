"""maitre.toml: its schema, its meaning and its reloading."""
