"""Which positions of which sequences run in the next step."""
