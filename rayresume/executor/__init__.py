"""How the engine reaches its stages."""
