"""Checkpoints that are saved to shared memory, and written to disk by another process."""
