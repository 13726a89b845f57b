"""One replica's step loop, the driver's client for it, and the fleet of replicas. It knows nothing of Ray."""
