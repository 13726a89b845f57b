"""The life of one call: its identity and settings, admitting requests, committing results, and the heartbeat."""
