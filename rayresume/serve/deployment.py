"""For a Serve config: `import_path: rayresume.serve.deployment:build`."""

from rayresume.entrypoints.server.deployment import build

__all__ = ["build"]
