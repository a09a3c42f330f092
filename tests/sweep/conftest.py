from ci_fixtures import ci, here  # noqa: F401
