"""From what a caller sends to a request that the engine can run: options, tokens and grammars."""
