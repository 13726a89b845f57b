"""From chat messages to a prompt's text, through the model's chat template."""
