"""Files of prompts and files of results. No torch, no Ray."""
