"""A two-stage vision transformer, its graph and its threshold."""
