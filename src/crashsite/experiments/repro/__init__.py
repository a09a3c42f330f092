"""`crashsite repro`: measure a crash, and find the fewest tests that cause it."""
