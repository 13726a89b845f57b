"""Plain data and functions: no torch, no Ray, no storage."""
