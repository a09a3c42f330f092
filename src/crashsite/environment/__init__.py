"""Record the environment in which a program runs."""

from crashsite.environment._record import record

__all__ = ["record"]
