from dataclasses import asdict

import pytest
from huggingface_hub import ModelCard

import lmkiln
from lmkiln.pipeline.context import Context
from lmkiln.pipeline.graph import publish
from lmkiln.pipeline.publishing import republish
from lmkiln.recipe.loading import load_recipe
from lmkiln.recipe.schema import Publishing
from lmkiln.store.artifact import Artifact
from lmkiln.tracking.client import connection
from lmkiln.tracking.registry import MODEL, add_version
from lmkiln.tracking.server import artifact_root

REPO = "me/model"


def register(client, experiment, release):
    run = client.create_run(experiment)
    client.log_dict(run.info.run_id, release.recipe | {"publish": {"license": "mit", "private": False}}, "recipe.yaml")
    client.log_dict(run.info.run_id, asdict(release.reference), "reference.json")
    for name, score in release.scores.items():
        client.log_metric(run.info.run_id, name, score)
    model = Artifact("export", "", str(release.version), release.model.place, {})
    add_version(client, "demo", run, {MODEL: model}, {})


def planned(settings):
    context = Context(dry_run=True)
    context.run(publish, None, load_recipe("demo").model_copy(update={"publish": settings}))
    return context.stages["publish"]["status"]


def test_a_repo_follows_the_champion_only_once_the_champion_was_sent_there(hub, release):
    with connection() as client:
        experiment = client.create_experiment("demo", artifact_root())
        for version in (1, 2):
            register(client, experiment, release(version))
        client.set_registered_model_alias("demo", "champion", "2")

    pinned = lmkiln.publish("demo@1", "me/pinned")
    assert (pinned["tag"], pinned["private"], republish("demo")) == ("v1", True, None)
    assert lmkiln.publish("demo@champion", REPO, tags=["mine"])["tag"] == "v2"
    settings = Publishing(repo=REPO, license="mit", tags=["mine"])
    hub.requests.clear()
    assert republish("demo").cached and [method for method, _ in hub.requests] == ["GET", "GET"]
    assert (planned(settings), planned(Publishing(repo=REPO))) == ("cached", "would run")

    client.set_registered_model_alias("demo", "champion", "1")
    hub.status = 400
    with pytest.raises(lmkiln.KilnError, match="400"):
        republish("demo")
    hub.status = None
    assert planned(settings) == "would run"
    assert republish("demo").tag == "v1"
    assert hub.files(REPO)["model.safetensors"] == (release(1).model.place / "model.safetensors").read_bytes()
    card = ModelCard(hub.files(REPO)["README.md"].decode())
    assert (card.data.license, card.data.tags) == ("mit", ["mine", "lmkiln"]) and "Version 1 " in card.text
    assert hub.messages["me/pinned"] == ["Publish version 1"]
