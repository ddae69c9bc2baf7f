import pytest


@pytest.fixture
def daemon(daemon, monkeypatch):
    monkeypatch.setenv("SHMD_ADDRESS", daemon.address)
    return daemon


@pytest.fixture
def some_daemon(client, monkeypatch):
    monkeypatch.setenv("SHMD_ADDRESS", client.address)
