"""The id of a test, and its parts. It is in the agent because the agent cannot import `model`."""

from __future__ import annotations


class TestId(str):
    """A test's id, as pytest or unittest writes it.

    pytest writes `tests/test_io.py::TestRead::test_csv[utf-8]`, and unittest writes
    `tests.test_io.TestRead.test_csv`. Each part is a plain `str`, empty if the id lacks it.
    msgspec cannot encode a subclass of `str`, so records keep ids as plain strings.
    """

    __slots__ = ()
    __test__ = False  # Keeps pytest from collecting this class.

    def __new__(cls, text: str | None) -> TestId:
        return super().__new__(cls, text or "")

    def _parameters_start(self) -> int:
        # The name of a file or folder may contain brackets too: `app/[id]/test_a.py::test_b`.
        file, separator, _ = self.partition("::")
        names_a_file = separator and ("[" not in file or file.endswith(".py"))
        start = self.find("[", len(file) if names_a_file else 0)
        return len(self) if start < 0 else start

    @property
    def function(self) -> str:
        """The id without its parameters: `tests/test_io.py::TestRead::test_csv`."""
        return self[: self._parameters_start()]

    @property
    def has_parameters(self) -> bool:
        """Whether this is one case of a parametrized test."""
        return self._parameters_start() < len(self)

    @property
    def parameters(self) -> str:
        """The text between the brackets: `utf-8`."""
        return self[self._parameters_start() + 1 :].removesuffix("]")

    @property
    def file(self) -> str:
        """The text before the first `::`, or all of an id that has none: `tests/test_io.py`."""
        return self.partition("::")[0]

    @property
    def in_file(self) -> str:
        """The text after the first `::`, with the parameters: `TestRead::test_csv[utf-8]`."""
        return self.partition("::")[2]

    @property
    def name(self) -> str:
        """The text after the last `::`, without the parameters: `test_csv`."""
        return self.function.rpartition("::")[2]

    @property
    def method(self) -> str:
        """Like `name`, but also without the dotted module and class of a unittest id."""
        return self.name.rpartition(".")[2]
