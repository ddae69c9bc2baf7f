"""A cache of values that any process of the node builds at first use."""
