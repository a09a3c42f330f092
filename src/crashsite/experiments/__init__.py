"""`repro`, `bisect` and `verify`: make the runs that a search asks for.

Each has its own module, `repro`, `bisection` and `verify`, so that it imports only what it needs.
"""

from crashsite.experiments._bench import Options, Plan

__all__ = ["Options", "Plan"]
