"""The step loop, the supervisor and the run that they work for. It knows nothing of Ray."""
