"""JSON schemas: rewriting them so that llguidance enforces them rightly, and checking finished outputs."""
