import json
import os
import socket

import pytest
import torch
from typer.testing import CliRunner

import lmkiln
from lmkiln.cli.app import app
from lmkiln.runtime import addresses
from tests.hub_stand_in import hub_stand_in


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    lmkiln.init(tmp_path)
    monkeypatch.chdir(tmp_path)
    addresses.move_prefect(tmp_path, addresses.free_port())
    addresses.move_mlflow(addresses.free_port())
    with hub_stand_in(tmp_path / "hf", logged_in=True, monkeypatch=monkeypatch) as hub:
        yield hub


def found(*arguments):
    return {finding["check"]: finding for finding in lmkiln.doctor(*arguments)}


def test_a_sound_machine_has_no_problem_and_nothing_is_left_behind(hub, home):
    done = CliRunner().invoke(app, ["doctor", "recipe.yaml", "publish.repo=me/new", "--json"])
    statuses = {finding["check"]: finding["status"] for finding in json.loads(done.stdout)}
    assert done.exit_code == 0
    assert {statuses[check] for check in ("device", "precision", "project", "store", "hub", "publish")} == {"ok"}
    assert statuses["services"] == "note"
    assert not hub.refs and not list(home.glob("store/*/*/manifest.json"))


def test_all_problems_are_reported_at_once_each_with_its_fix(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_revoked_long_ago")
    monkeypatch.setenv("LMKILN_STORE", str(tmp_path / "recipe.yaml"))
    monkeypatch.setenv("PREFECT_API_URL", f"http://me:my-password@127.0.0.1:{addresses.free_port()}/api")
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        addresses.move_mlflow(squatter.getsockname()[1])
        findings, done = found(), CliRunner().invoke(app, ["doctor"])
    fixes = {check: finding["fix"] for check, finding in findings.items() if finding["status"] == "problem"}
    expected = {"prefect": "PREFECT_API_URL", "mlflow": "--mlflow-port", "store": "LMKILN_STORE", "hub": "HF_TOKEN"}
    assert all(word in fixes[check] for check, word in expected.items())
    assert done.exit_code == 1 and fixes["store"] in done.stdout and "my-password" not in done.stdout


@pytest.mark.parametrize(
    ("cuda", "visible", "fix"), [(None, "", "pip install"), ("13.0", "", "unset"), ("13.0", None, "driver")]
)
def test_a_gpu_that_torch_cannot_use_is_a_problem(tmp_path, monkeypatch, cuda, visible, fix):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA L4, 470.57'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    findings = found("recipe.yaml", {"train.device": "cuda"})
    assert findings["gpu"]["status"] == findings["device"]["status"] == "problem"
    assert "NVIDIA L4" in findings["gpu"]["detail"] and fix in findings["gpu"]["fix"]


@pytest.mark.parametrize(
    ("said", "detail"),
    [
        (
            "no kernel image is available for execution on the device",
            "no kernels for Tesla P100 (sm_60), only for sm_75",
        ),
        ("CUDA-capable device(s) is/are busy or unavailable", "GPU 1 does not compute"),
    ],
)
def test_a_gpu_on_which_no_kernel_runs_is_a_problem(monkeypatch, said, detail):
    def ones(size, device):
        if device.index == 1:
            raise torch.AcceleratorError(f"CUDA error: {said}")
        return torch.zeros(size)

    answers = {"is_available": True, "device_count": 2, "get_device_name": "Tesla P100"}
    for name, answer in (answers | {"get_device_capability": (6, 0), "get_arch_list": ["sm_75"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch, "ones", ones)
    finding = found()["device"]
    assert finding["status"] == "problem" and detail in finding["detail"] and finding["fix"]


def test_what_the_hub_lacks_is_a_problem_only_for_a_recipe_that_publishes(hub, monkeypatch):
    hub.add_commit("me/open", {})
    for repo, cause in [("me/open", "is public"), ("you/new", "owner")]:
        finding = found("recipe.yaml", {"publish.repo": repo})["publish"]
        assert finding["status"] == "problem" and cause in finding["detail"] and finding["fix"]
    for token, hub.status in [("", None), (hub.read_token, None), (hub.token, 503)]:  # noqa: B020
        monkeypatch.setenv("HF_TOKEN", token)
        assert found()["hub"]["status"] == "note"
        assert found("recipe.yaml", {"publish.repo": "me/new"})["hub"]["status"] == "problem"
