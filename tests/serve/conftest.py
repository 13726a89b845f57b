import pytest


@pytest.fixture(autouse=True)
def store(tmp_path_factory, monkeypatch):
    """A default store for each test, or an unnamed server would go on with the batches of an earlier test."""
    folder = tmp_path_factory.mktemp("store")
    monkeypatch.setenv("RAYRESUME_STORE", str(folder))
    return folder
