"""The import path that Serve configs name. The server is in `entrypoints/server`."""
