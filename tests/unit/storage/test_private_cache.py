import stat

import pytest

from clozekit.storage.private_cache import get_cache_directory, read_private_document, write_private_document


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_document_is_readable_only_by_its_owner():
    assert read_private_document(write_private_document("東京")) == "東京".encode()
    assert stat.S_IMODE(get_cache_directory().stat().st_mode) == 0o700


def test_corrupt_document_is_a_cache_miss():
    key = write_private_document("text")
    (path,) = get_cache_directory().iterdir()
    path.write_bytes(path.read_bytes()[:-4])
    assert read_private_document(key) is None


def test_unwritable_cache_does_not_fail_the_run(cache_home, caplog):
    cache_home.touch()
    assert read_private_document(write_private_document("text")) is None
    assert "compare cannot quote them" in caplog.text
