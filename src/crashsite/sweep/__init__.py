"""Fetch the logs of many jobs, and record what each shows."""
