"""What is known of past jobs and their crashes, in one SQLite file."""

from crashsite.store.database import default_path
from crashsite.store.runs import remember_run, run_key
from crashsite.store.store import Store, open_store

__all__ = ["Store", "default_path", "open_store", "remember_run", "run_key"]
