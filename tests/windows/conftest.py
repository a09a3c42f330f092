import pytest
from windows_project import WindowsProject, start_wine


@pytest.fixture(scope="session", autouse=True)
def wine_server():
    start_wine()


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my tests (größe) 试"
    folder.mkdir()
    return WindowsProject(folder)
