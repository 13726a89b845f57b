"""Stages as Ray actors. Nothing outside this folder imports Ray's core."""
