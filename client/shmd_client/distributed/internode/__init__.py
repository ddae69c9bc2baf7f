"""Collectives in a group that spans nodes."""
