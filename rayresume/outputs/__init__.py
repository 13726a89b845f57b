"""From tokens to what a caller receives: stream chunks, reasoning, tool calls and checked JSON."""
