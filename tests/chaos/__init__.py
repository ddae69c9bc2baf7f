"""A seeded campaign of faults against every feature at once. Run it with `make chaos`."""
