"""The commands that run a user's command many times: `repro`, `bisect` and `verify`."""
