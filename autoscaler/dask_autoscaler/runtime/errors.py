"""Errors that mean something to the process as a whole."""


class SetupError(Exception):
    """The program cannot run as it was set up. The message is one line that names the cause and the fix."""


class TransientError(Exception):
    """A failure of something we depend on, and no bug of ours: it is logged without a traceback, and retried."""

    @property
    def routine(self) -> bool:
        """Whether it is so ordinary that only a debug log should show it."""
        return False
