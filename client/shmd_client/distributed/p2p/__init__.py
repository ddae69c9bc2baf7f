"""Send and receive between two ranks."""
