"""From a JSON schema, a pattern or a list of tools to a grammar that llguidance enforces."""
