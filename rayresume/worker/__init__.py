"""One stage: its step, and the model runners behind it."""
