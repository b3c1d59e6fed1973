"""Checks of arguments that every part of the workbench makes."""


class UsageError(Exception):
    """A user's mistake in a command: printed without a traceback, with exit status 2."""
