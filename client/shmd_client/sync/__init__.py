"""Barriers, locks, events, counters and queues: algorithms over small named segments."""
