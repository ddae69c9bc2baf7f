"""Why a daemon does not start."""


class CannotStart(Exception):
    """The message is complete, and meant for the operator."""
