import logging
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.redaction import redacted, redacted_values, redacting_logs, without_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see https://me:p@ss@host/a.txt now", "see https://***@host/a.txt now"),
        ("zip://a.txt::https://host/b.zip?sig=abc&se=1 failed", "zip://a.txt::https://host/b.zip?*** failed"),
        ('["http://a/x?k=1","http://b/y?k=2"]', '["http://a/x?***","http://b/y?***"]'),
        ("Retrying after 'reset': /b.zip?X-Amz-Signature=abc", "Retrying after 'reset': /b.zip?***"),
    ],
)
def test_logins_and_queries_are_hidden(text, shown):
    assert redacted(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "http://127.0.0.1:5000/#/experiments/1/runs/2?workflowType=machine_learning",
        "s3://bucket/part-?.txt",
        "hf://me/model/file@2x.txt",
        "Did you mean train.lr? Try a=b.",
        "/models/tokenizer-of-mine has 1024",
    ],
)
def test_links_globs_and_sentences_stay(text, monkeypatch):
    monkeypatch.setenv("TOKENIZER_PATH", "/models/tokenizer-of-mine")
    monkeypatch.setenv("MAX_TOKEN", "1024")
    assert redacted(text) == text


@given(st.text(max_size=20), st.text("abcXYZ019/+=%@:&~", max_size=20))
def test_no_password_or_signature_survives_whatever_stands_before(before, tail):
    secret = quote(f"Secret{tail}", safe="")
    assert "Secret" not in redacted(f"{before} https://me:{secret}@host/a?x=1&sig=Secret{tail}")


@pytest.mark.parametrize("name", ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "MLFLOW_TRACKING_PASSWORD"])
def test_the_environments_secrets_leave_errors_values_and_any_librarys_log(name, monkeypatch, caplog):
    monkeypatch.setenv(name, secret := "abc/123+secret")
    assert str(KilnError(f"Refused {secret}.")) == "Refused ***."
    assert redacted_values({"a": [f"x {secret}", 1]}) == {"a": ["x ***", 1]}
    with redacting_logs():
        logging.getLogger("some.library").warning("Sent %s", secret, exc_info=ValueError(secret))
    assert "Sent ***\nValueError: ***" in caplog.text


def test_an_error_that_quotes_a_huge_or_undecodable_text_can_still_be_shown_and_stored():
    text = str(KilnError(f"a.txt\udcff has {'x' * 10**6} in it.\nThe way out."))
    assert text.encode().startswith(b"a.txt\\udcff has xxx")
    assert text.endswith("xxx in it.\nThe way out.")
    assert len(text) < 1000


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
