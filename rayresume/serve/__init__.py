"""A pipeline behind HTTP. `manager` owns the run, `app` is the HTTP side, and `deployment` puts it on Ray Serve."""
