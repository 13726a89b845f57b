"""All of a driver's replicas: the router between them, and the supervisors that keep their stages alive."""
