import subprocess

import pytest
import wine
from windows import NATIVE, WindowsProject


@pytest.fixture(scope="session", autouse=True)
def wine_server():
    """Wine's own services must not inherit the pipes of a test, which waits for their end."""
    if not NATIVE:
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(["wineserver", "-p60"], env=wine.ENVIRON, **quiet)
        subprocess.run(["wine", "cmd", "/c", "exit"], env=wine.ENVIRON, check=True, **quiet)


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my tests (größe) 试"
    folder.mkdir()
    return WindowsProject(folder)
