"""The step loop, the fleet of replicas and the run that they work for. It knows nothing of Ray."""
