import pytest

from lmkiln.pipeline.graph import plan
from lmkiln.recipe.schema import Retention
from lmkiln.runtime.errors import KilnError
from lmkiln.tracking.client import connection
from lmkiln.tracking.promotion import prune_versions
from lmkiln.tracking.published import release_of


@pytest.mark.long
def test_a_child_follows_its_parent_and_keeps_it_from_being_pruned(team):
    team.write("prose.jsonl", team.prose(300))
    team.write("chats.jsonl", team.chats(200))
    team.recipe("base", "data: {source: prose.jsonl, holdout: {fraction: 0.15}}")
    team.recipe(
        "child", "data: {source: chats.jsonl, holdout: {fraction: 0.15}}\nmodel: {pretrained: base.yaml}", new=False
    )
    assert plan(team.spec("child"))["parent"]["status"] == "would run"
    first = team.retrain("child")
    assert [each["outcome"] for each in (*team.watcher.subflows, first)] == ["promoted", "promoted"]
    assert [team.retrain("child")["outcome"], team.watcher.subflows[0]["outcome"]] == ["unchanged", "unchanged"]

    assert team.run("base", {"train.steps": 90})["outcome"] == "promoted"
    with connection() as client:
        assert prune_versions(client, "base", Retention(keep_champions=0)) == []
    second = team.retrain("child", {"model.pretrained": "base@champion"})
    assert second["stages"]["train"]["status"] == "built"
    with connection() as client:
        versions = [client.get_model_version("child", number) for number in ("1", "2")]
        assert [each.tags["lmkiln.parent"] for each in versions] == ["base@1", "base@2"]
        assert client.get_run(second["mlflow_run_id"]).data.tags["lmkiln.parent"] == "base@2"
        assert "pretrained" not in release_of(client, versions[1]).recipe["model"]
        client.set_registered_model_alias("child", "champion", "2")
        assert prune_versions(client, "base", Retention(keep_champions=0)) == [1]

    with pytest.raises(KilnError, match="cycle: base starts from child starts from base"):
        team.run("base", {"model.pretrained": "child@champion", "tokenizer": None})

    team.write("metrics.py", "def score(folder):\n    return 1 / 0\n")
    with pytest.raises(KilnError, match=r"evaluate.tasks.mine: your function score failed. ZeroDivisionError"):
        team.run(
            "child",
            {
                "model.pretrained": "base@2",
                "train.steps": 10**9,
                "evaluate.tasks.mine": {"kind": "function", "function": f"{team.folder}/metrics.py:score"},
            },
        )


def test_recipes_that_name_each_other_are_refused(team):
    for name, other in (("a", "b"), ("b", "a")):
        team.recipe(name, f"data: {{source: absent.txt}}\nmodel: {{pretrained: {other}.yaml}}", new=False)
    with pytest.raises(KilnError, match="cycle: a starts from b starts from a"):
        team.run("a")
