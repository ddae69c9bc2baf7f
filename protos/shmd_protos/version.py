"""The release that both sides report."""

__version__ = "0.4.0"
