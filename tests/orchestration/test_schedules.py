"""With the services down. What is written is read back with PyYAML, as Prefect reads it."""

from datetime import datetime
from pathlib import Path

import pytest
import yaml

import lmkiln
from lmkiln.orchestration.prefect_yaml import next_tick

SHIPPED = (Path(__file__).parents[2] / "prefect.yaml").read_text()
NIGHTLY = {"cron": "0 3 * * *", "timezone": "Europe/Paris"}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prefect.yaml").write_text(SHIPPED)
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/mine.yaml").write_text("name: 'no'\ndata: {source: texts}")
    return tmp_path / "prefect.yaml"


def deployments(file):
    return yaml.safe_load(file.read_bytes())["deployments"]


def test_no_install_starts_training_by_itself():
    schedules = [each for entry in yaml.safe_load(SHIPPED)["deployments"] for each in entry.get("schedules", [])]
    assert [(each["cron"], each["active"]) for each in schedules] == [("0 3 * * *", False)]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_schedule_is_added_and_the_rest_of_the_file_stays_as_it_was(file, encoding, newline):
    file.write_text(SHIPPED, encoding, newline=newline)
    before, overrides = file.read_bytes(), {"train.lr": 1e-5, "prompt.template": "on: {text} # é\n", "data.text": "off"}
    assert lmkiln.schedule("recipes/mine.yaml", overrides, **NIGHTLY)["active"]
    assert file.read_bytes().startswith(before)
    entry = deployments(file)[-1]
    assert (entry["name"], entry["schedules"]) == ("no", [NIGHTLY | {"active": True}])
    assert entry["parameters"] == {"recipe": "recipes/mine.yaml", "overrides": overrides}


def test_a_schedule_goes_on_and_off_in_place_and_keeps_what_the_user_added(file):
    file.write_text(SHIPPED + "    tags: [mine]\n    paused: true\n")
    count = len(deployments(file))
    for options in ({"timezone": "Asia/Tokyo"}, {"off": True}, {}, {"cron": "*/5 * * * *"}, {"off": True}):
        active = lmkiln.schedule("coco", **options)["active"]
        assert active == deployments(file)[-1]["schedules"][0]["active"] == ("off" not in options)
    assert deployments(file)[-1]["schedules"] == [{"cron": "*/5 * * * *", "timezone": "Asia/Tokyo", "active": False}]
    assert (len(deployments(file)), deployments(file)[-1]["tags"]) == (count, ["mine"])


def test_paths_mean_the_same_to_the_worker_and_a_lost_recipe_can_still_be_stopped(file, monkeypatch):
    monkeypatch.chdir("recipes")
    lmkiln.schedule("mine.yaml", {"data.source": "more"}, **NIGHTLY)
    expected = {"recipe": "recipes/mine.yaml", "overrides": {"data.source": str(file.parent / "recipes/more")}}
    assert deployments(file)[-1]["parameters"] == expected
    Path("mine.yaml").unlink()
    assert not lmkiln.schedule("no", off=True)["active"]


def test_a_new_schedule_runs_in_the_pool_of_the_other_deployments(file):
    file.write_text(SHIPPED.replace("work_pool: *pool", "work_pool: {name: gpu}"))
    lmkiln.schedule("demo", **NIGHTLY)
    assert deployments(file)[-1]["work_pool"] == {"name": "gpu"}


@pytest.mark.parametrize("text", ["", "name: mine\n", "deployments: []\n", "deployments:\n- name: other\n"])
def test_any_prefect_yaml_takes_a_schedule(file, text):
    file.write_text(text)
    lmkiln.schedule("demo", **NIGHTLY)
    assert [entry["name"] for entry in deployments(file)] == ["other"] * ("other" in text) + ["demo"]


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({}, {}, "Say when"),
        ({}, {"cron": "nightly"}, "five fields"),
        ({}, {"cron": "61 * * * *"}, "Bad minute"),
        ({}, {"cron": "0 0 31 2 *"}, "is not a cron schedule"),
        ({}, NIGHTLY | {"timezone": "berlin"}, "such as Europe/Berlin"),
        ({}, {"off": True}, "demo has no schedule"),
        ({"train.step": 1}, NIGHTLY, "steps"),
        ({"tokenizer.chat_template": "{{ messages }}"}, NIGHTLY, "Prefect would replace"),
        ({"data.source": "https://me:hunter2@127.0.0.1/a.txt"}, NIGHTLY, "holds a secret"),
    ],
)
def test_a_mistake_is_named_and_the_file_is_left_alone(file, overrides, options, message):
    with pytest.raises(lmkiln.KilnError, match=message):
        lmkiln.schedule("demo", overrides, **options)
    assert file.read_text() == SHIPPED


@pytest.mark.parametrize("cron", ["0 3 * * *", "30 2 1 * mon", "15 */6 * 3-10 1-5", "0 0 L * *", "0 4 * * 7"])
def test_the_next_run_is_the_one_that_prefect_will_schedule(cron):
    from prefect.server.schemas.schedules import CronSchedule

    theirs = CronSchedule(cron=cron, timezone="America/New_York")._get_dates_generator(n=1)
    assert next_tick(cron, "America/New_York").timestamp() == datetime.timestamp(next(theirs))
