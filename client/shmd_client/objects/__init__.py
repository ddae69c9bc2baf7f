"""Whole objects in shared memory: share, load, records and channels."""
