"""A pipeline behind HTTP. `desk` has the run, `app` and its two dialects the HTTP, and `deployment` Ray Serve."""
