import pytest

from crashsite.model import TestId


@pytest.mark.parametrize(
    ("text", "function", "parameters", "name", "method"),
    [
        ("t/a.py::C::test_b[x::y[0]]", "t/a.py::C::test_b", "x::y[0]", "test_b", "test_b"),
        ("t/[id]/a.py::test_b[1.5]", "t/[id]/a.py::test_b", "1.5", "test_b", "test_b"),
        ("test_b[std::vector]", "test_b", "std::vector", "test_b", "test_b"),
        ("t.a.C.test_b", "t.a.C.test_b", "", "t.a.C.test_b", "test_b"),
        (None, "", "", "", ""),
    ],
)
def test_the_parts_of_an_id(text, function, parameters, name, method):
    test = TestId(text)
    assert (test.function, test.parameters) == (function, parameters)
    assert (test.name, test.method) == (name, method)
    assert test.has_parameters == bool(parameters)
