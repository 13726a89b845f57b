"""Which runner is known to give an architecture's right answers."""
