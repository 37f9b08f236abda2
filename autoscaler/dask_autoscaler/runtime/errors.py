"""Errors that a person must fix."""


class SetupError(Exception):
    """The program cannot run as it was set up. The message is one line that names the cause and the fix."""
