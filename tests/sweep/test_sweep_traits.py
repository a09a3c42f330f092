import pytest

from crashsite.model import Job
from crashsite.sweep.traits import traits


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("test", ["linux-amd64-gpu-l4-earliest-1"]),
        ("test (ubuntu-latest, driver=earliest)", []),
        ("test", ["ubuntu-latest", "driver-earliest"]),
    ],
)
def test_a_driver_label_in_any_spelling(name, labels):
    found, _ = traits(Job(key="k", name=name, labels=labels), None, is_file=False)
    assert [value for trait, value in found if trait == "driver label"] == ["earliest"]
