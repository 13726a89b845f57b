"""The engine, the supervisor and the stage actors."""
