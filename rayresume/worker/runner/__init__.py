"""The model runners, which take a step's sequences through a stage's layers."""
