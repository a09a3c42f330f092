"""The exceptions that reach users."""


class UserError(Exception):
    """A wrong call or unreadable input. Its text is one line that names the cause."""


class StartError(UserError):
    """The command that crashsite is to run could not be started."""
