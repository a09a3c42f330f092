"""Text in, evidence out."""

from crashsite.logs._dump import dumped_stack
from crashsite.logs._traceback import hidden_exception
from crashsite.logs._words import last_words

__all__ = ["dumped_stack", "hidden_exception", "last_words"]
