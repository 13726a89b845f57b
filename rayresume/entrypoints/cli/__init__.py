"""The subcommands of `rayresume`. `rayresume/__main__.py` puts them together, with `serve` from `serve/command.py`."""
