import pytest


@pytest.fixture
def tune(monkeypatch):
    """Sets one of the service's constants, given as "package.module.NAME", for the length of a test."""
    return lambda constant, value: monkeypatch.setattr(f"tdstream.service.{constant}", value)
