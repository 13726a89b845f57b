"""Runs and plans, put into words and pictures. Imports neither torch nor Ray."""
