"""Batch jobs, which turn files of prompts into files of results. Nothing here imports torch or Ray."""
