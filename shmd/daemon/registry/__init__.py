"""Decides what exists and for how long. It does no I/O, reads no clock and never awaits."""
