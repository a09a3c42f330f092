"""The CI services that can be swept."""

SERVICES = {"github": "OWNER/REPO", "gitlab": "GROUP/PROJECT"}
"""How each service names a project. Each is a module here, with a function `connect`."""
