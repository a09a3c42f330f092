"""Where a crash happened."""

from msgspec import Struct


class Environment(Struct, kw_only=True):
    python: str | None = None
    free_threaded: bool | None = None
    executable: str | None = None
    platform: str | None = None
    libc: str | None = None
    packages: dict[str, str] = {}
    cpu: str | None = None
    cpu_features: list[str] = []
    gpus: list[str] = []
    gpu_driver: str | None = None
    variables: dict[str, str] = {}
    """Allow-listed environment variables only."""
