"""Fixtures for the tests of sweeps, groups and the store."""

import pytest
from ci_server import TOKEN, Service


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def ci(monkeypatch):
    service = Service()
    for name in ("GH_TOKEN", "GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN", "GITLAB_API_URL"):
        monkeypatch.delenv(name, raising=False)
    for name in ("GITHUB_API_URL", "GITLAB_URL"):
        monkeypatch.setenv(name, service.url)
    for name in ("GITHUB_TOKEN", "GITLAB_TOKEN"):
        monkeypatch.setenv(name, TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("crashsite.sweep.services.http._BACKOFF", 0.005)
    yield service
    service.close()
    assert not service.leaks
