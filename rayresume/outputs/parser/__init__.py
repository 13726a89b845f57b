"""Splits an output's text into its answer, its reasoning and its tool calls. The stages know nothing of this.

A whole output is split exactly as a stream is, so the pieces of a stream add up to it.
"""
