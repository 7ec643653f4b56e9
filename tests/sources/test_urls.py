import pytest

from lmkiln.sources.urls import without_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:p@ss@host/a.txt?sig=1#key failed", "https://host/a.txt failed"),
        ("zip://a/b.json::https://me:pass@host/a.zip?sig=1", "zip://a/b.json::https://host/a.zip"),
        ("hf://me/repo@v1/a.txt", "hf://me/repo@v1/a.txt"),
    ],
)
def test_logins_and_queries_are_left_out(text, shown):
    assert without_secrets(text) == shown
