"""The one exception that reaches users."""


class UserError(Exception):
    """A wrong call or unreadable input. Its text is one line that names the cause."""
