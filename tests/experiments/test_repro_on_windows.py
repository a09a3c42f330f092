import json

from windows_project import WindowsProject, start_wine


def test_a_crash_is_shrunk_to_its_test(tmp_path):
    start_wine()
    project = WindowsProject(tmp_path)
    project.write(
        "test_a.py", "import faults\ndef test_a(): pass\ndef test_b(): faults.write_null()"
    )
    words = "repro", "--json", "--runs", "1", "--budget", "2", "--", project.python, "-m", "pytest"
    found = json.loads(project.run([*project.crashsite, *words], options=None).stdout)
    assert (found["tests"], found["minimal"]) == (["test_a.py::test_b"], True)
