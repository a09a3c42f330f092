import pytest
from live import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(params=["forked", "fresh", "untraced", "portable"])
def each_way(request, project):
    """A project, once for each way in which a successor starts and a death is seen."""
    if request.param == "fresh":
        project.write("pool.py", "import faults; faults.start_pool()")
        project.write("pytest.ini", "[pytest]\naddopts = -p pool")
    elif request.param == "untraced":
        project.options = ["--no-trace"]
    elif request.param == "portable":
        project.env["CRASHSITE_PLATFORM"] = "portable"
    project.way = request.param
    return project
