"""Install, from conda-forge into .tools, the other Pythons that the tests supervise."""

import asyncio
import subprocess
import sys
from pathlib import Path

import rattler

TOOLS = Path(__file__).resolve().parent.parent / ".tools"
UV = Path(sys.executable).with_name("uv")

PYTHONS = {
    "3.9": (["python=3.9"], ["pytest==7.0.*", "pytest-xdist"]),
    "3.12": (["python=3.12"], ["pytest==8.*", "pytest-xdist"]),
    "3.14t": (["python-freethreading=3.14"], ["pytest==9.*", "pytest-xdist"]),
}


async def conda(folder: Path, specs: list[str]) -> None:
    records = await rattler.solve(
        ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, folder, show_progress=False)


def once(name: str, recipe: object, make) -> None:
    """Make a folder, unless the same recipe has already been carried out there."""
    stamp = TOOLS / name / ".recipe"
    if not (stamp.exists() and stamp.read_text() == repr(recipe)):
        make(TOOLS / name)
        stamp.write_text(repr(recipe))


def linux_python(folder: Path, specs: list[str], packages: list[str]) -> None:
    asyncio.run(conda(folder, specs))
    install = [UV, "pip", "install", "-q", "--compile-bytecode", "--python", folder / "bin/python"]
    subprocess.run([*install, *packages], check=True)


if __name__ == "__main__":
    for name, recipe in PYTHONS.items():
        once(f"python{name}", recipe, lambda folder, recipe=recipe: linux_python(folder, *recipe))
