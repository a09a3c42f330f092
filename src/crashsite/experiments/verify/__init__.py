"""`crashsite verify`: check that a crash is fixed."""
