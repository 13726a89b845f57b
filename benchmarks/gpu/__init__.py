"""The whole product on one card: `python -m benchmarks.gpu`."""
