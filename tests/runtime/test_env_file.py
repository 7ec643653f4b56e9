import os
from unittest.mock import patch
from urllib.request import proxy_bypass_environment

import pytest

from lmkiln.orchestration.services import differing_credentials
from lmkiln.runtime import environment
from lmkiln.runtime.environment import configure_dependencies, load_env_file, prefer_env_file, shell_environment
from lmkiln.runtime.errors import KilnError


@pytest.fixture
def path(tmp_path, monkeypatch):
    (tmp_path / "prefect.yaml").touch()
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    monkeypatch.setattr(environment, "_changes", {})
    with patch.dict(os.environ, {"FROM_SHELL": "shell"}, clear=True):
        yield tmp_path / ".env"


def test_a_file_saved_on_windows_fills_in_what_the_shell_lacks(path):
    path.write_bytes(b'\xef\xbb\xbfFIRST=a$b\r\nexport QUOTED="x y"\r\nEMPTY=\r\nFROM_SHELL=file\r\n')
    load_env_file()
    assert [os.environ.get(name) for name in ("FIRST", "QUOTED", "EMPTY", "FROM_SHELL")] == [
        "a$b",
        "x y",
        None,
        "shell",
    ]
    assert "FIRST" not in shell_environment()


def test_a_later_run_follows_the_file_but_not_over_what_the_program_set(path):
    path.write_text("ROTATED=old\nREMOVED=old\nOWN=old")
    load_env_file()
    os.environ["OWN"] = "mine"
    path.write_text("ROTATED=new\nOWN=new")
    load_env_file()
    assert [os.environ.get(name) for name in ("ROTATED", "REMOVED", "OWN")] == ["new", None, "mine"]


def test_a_worker_prefers_the_file_but_keeps_its_server(path):
    path.write_text("PREFECT_API_KEY=first")
    load_env_file()
    path.write_text("FROM_SHELL=rotated\nPREFECT_API_KEY=second")
    prefer_env_file()
    assert (os.environ["FROM_SHELL"], os.environ["PREFECT_API_KEY"]) == ("rotated", "first")
    path.unlink()
    prefer_env_file()
    assert os.environ["FROM_SHELL"] == "shell"


def test_credentials_differ_only_where_a_run_would_see_other_values(path):
    path.write_text("HF_TOKEN=rotated")
    load_env_file()
    assert differing_credentials({"HF_TOKEN": "old", "EDITOR": "vi"}) is None
    assert "differ in AWS_PROFILE. Put the right values in .env" in differing_credentials({"AWS_PROFILE": "a"})
    os.environ["HF_TOKEN"] = "exported"
    assert "differ in HF_TOKEN. Its runs take them from .env" in differing_credentials({})


def test_a_file_in_utf_16_is_named_when_a_run_starts_and_not_on_import(path):
    path.write_text("HF_TOKEN=x", "utf-16")
    configure_dependencies()
    with pytest.raises(KilnError, match=r"\.env cannot be read"):
        load_env_file()


def test_a_proxy_is_not_sent_what_is_meant_for_our_own_servers(path):
    path.write_text("HTTP_PROXY=http://proxy.invalid\nNO_PROXY=inside.invalid")
    configure_dependencies()
    bypassed = [host for host in ("127.0.0.1", "inside.invalid", "outside.invalid") if proxy_bypass_environment(host)]
    assert bypassed == ["127.0.0.1", "inside.invalid"]
