"""The agent's folder on PYTHONPATH, through which a new Python finds it."""

from __future__ import annotations

import os
from collections.abc import Mapping

from . import link


def _folder() -> str:
    return os.path.join(link.settings["workspace"], "boot")


def _users_entries(environ: Mapping[str, str]) -> list[str]:
    entries = environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else []
    return [entry for entry in entries if entry != _folder()]


def with_agent(environ: Mapping[str, str]) -> dict[str, str]:
    return {**environ, "PYTHONPATH": os.pathsep.join([_folder(), *_users_entries(environ)])}


def hide() -> None:
    """Where they are traced, the children of tests have no use for it."""
    if link.is_traced():
        os.environ["PYTHONPATH"] = os.pathsep.join(_users_entries(os.environ))
        if not os.environ["PYTHONPATH"]:
            del os.environ["PYTHONPATH"]


def restore() -> None:
    os.environ["PYTHONPATH"] = with_agent(os.environ)["PYTHONPATH"]
