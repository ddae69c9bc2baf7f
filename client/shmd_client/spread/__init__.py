"""`load` and `records` with a group: one build, and then a copy for each node that lacks it."""
