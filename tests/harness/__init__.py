"""Real daemons and real processes for tests and benchmarks."""
