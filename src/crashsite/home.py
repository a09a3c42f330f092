"""The folder for what crashsite keeps about a project."""

import os

FOLDER = ".crashsite"


def home() -> str:
    """`.crashsite`, made if need be. It ignores itself in git."""
    os.makedirs(FOLDER, exist_ok=True)
    ignore = os.path.join(FOLDER, ".gitignore")
    if not os.path.exists(ignore):
        with open(ignore, "w", encoding="ascii") as file:
            file.write("*\n")
    return FOLDER
