import pytest
from ci_fixtures import ci, here  # noqa: F401
from live import Project
from report_history import month


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Only to be read."""
    month(path := tmp_path_factory.mktemp("month") / "store.db")
    return path
