"""Verdicts, rollbacks and retention, in a real registry. The findings are given, and the weights are a few bytes."""

import uuid
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pytest
from mlflow import MlflowClient

from lmkiln.evaluation.comparison import NotComparable
from lmkiln.evaluation.gate import Finding
from lmkiln.recipe.schema import Retention
from lmkiln.tracking.promotion import GATE_TAG, judge, promote, prune_versions, verdict_on, verdict_stands
from lmkiln.tracking.registry import MODEL_ID_TAG, WEIGHTS_TAG

BETTER, UNCLEAR, WORSE = Finding(True, "Better."), Finding(False, "Not clearly better."), Finding(False, "Worse.")


class Registry:
    def __init__(self, client, folder):
        self.client, self.name = client, uuid.uuid4().hex
        self.experiment = client.create_experiment(self.name, folder.as_uri())
        client.create_registered_model(self.name)

    def add(self, weights=None):
        run_id = self.client.create_run(self.experiment).info.run_id
        logged = self.client.create_logged_model(self.experiment, source_run_id=run_id)
        (folder := folder_of(logged.artifact_location)).mkdir(parents=True)
        (folder / "model.safetensors").write_text(weights := weights or uuid.uuid4().hex)
        tags = {WEIGHTS_TAG: weights, MODEL_ID_TAG: logged.model_id, GATE_TAG: "today's"}
        return self.client.create_model_version(self.name, logged.artifact_location, run_id, tags)

    def enter(self, scores, weights=None):
        return judge(self.client, self.add(weights), lambda champion: scores)

    def __getitem__(self, number):
        return self.client.get_model_version(self.name, str(number))

    @property
    def champion(self):
        return int(self.client.get_model_version_by_alias(self.name, "champion").version)


def folder_of(uri):
    return Path(url2pathname(urlsplit(uri).path))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    uri = f"sqlite:///{tmp_path_factory.mktemp('registry')}/mlflow.db"
    return MlflowClient(uri, uri)


@pytest.fixture
def registry(client, tmp_path):
    return Registry(client, tmp_path)


def test_only_a_clearly_better_model_gets_the_alias_and_each_keeps_its_reason(registry):
    verdicts = [registry.enter(scores) for scores in (BETTER, UNCLEAR, WORSE, BETTER)]
    assert [verdict.outcome for verdict in verdicts] == ["promoted", "rejected", "rejected", "promoted"]
    assert registry.champion == 4
    assert verdicts[1].reason == f"Not clearly better. `lmkiln promote {registry.name} 2` overrides this."
    stored, run = verdict_on(registry.client, registry[3]), registry.client.get_run(registry[3].run_id)
    assert (stored.outcome, stored.reason, int(stored.champion.version)) == ("rejected", verdicts[2].reason, 1)
    assert (run.data.tags["lmkiln.outcome"], run.data.tags["lmkiln.verdict"]) == ("rejected", stored.reason)


def test_a_verdict_stands_until_the_champion_or_the_gate_changes(registry):
    def standing(gate="today's"):
        return [verdict_stands(registry.client, registry[number], gate) for number in (1, 2)]

    registry.enter(BETTER)
    registry.enter(WORSE)
    assert (standing(), standing("another")) == ([True, True], [True, False])
    registry.enter(BETTER)
    assert standing() == [False, False]
    promote(registry.client, registry[1])
    assert verdict_stands(registry.client, registry[3], "another")


def test_a_model_that_cannot_be_compared_is_rejected_with_the_command_that_promotes_it(registry):
    def contest(champion):
        raise NotComparable("there is too little text")

    registry.enter(BETTER)
    verdict = judge(registry.client, registry.add(), contest)
    assert f"too little text. `lmkiln promote {registry.name} 2`" in verdict.reason
    assert (verdict.outcome, registry.champion) == ("rejected", 1)


def test_a_candidate_must_beat_the_version_that_is_the_champion_when_the_scoring_ends(registry):
    def contest(champion):
        registry.client.set_registered_model_alias(registry.name, "champion", "2")
        return BETTER if int(champion.version) == 1 else WORSE

    registry.enter(BETTER)
    registry.enter(UNCLEAR)
    verdict = judge(registry.client, registry.add(), contest)
    assert (verdict.outcome, int(verdict.champion.version)) == ("rejected", 2)
    assert registry.champion == 2


@pytest.mark.parametrize("in_mlflows_pages", [False, True])
def test_weights_that_were_rolled_back_never_win_again_by_themselves(registry, in_mlflows_pages):
    for weights in ("first", "second", "third"):
        registry.enter(BETTER, weights)
    if in_mlflows_pages:
        registry.client.set_registered_model_alias(registry.name, "champion", "1")
    else:
        assert promote(registry.client, registry[1]) == [2, 3]
    assert registry.enter(BETTER, "fourth").outcome == "promoted"
    assert prune_versions(registry.client, registry.name, Retention(keep_champions=0)) == [1, 2, 3]
    assert "version 2, which was rolled back" in registry.enter(BETTER, "second").reason
    assert (registry.enter(BETTER, "third").outcome, registry.champion) == ("rejected", 4)
    assert (promote(registry.client, registry[5]), registry.champion) == ([], 5)


@pytest.mark.parametrize("killed_at", ["set_registered_model_alias", "outcome"])
def test_a_run_that_is_killed_in_the_gate_reaches_the_same_verdict_next_time(registry, monkeypatch, killed_at):
    def dying(method):
        def call(*args):
            if killed_at == method.__name__ or f"lmkiln.{killed_at}" in args:
                raise KeyboardInterrupt
            return method(*args)

        return call

    registry.enter(BETTER)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        for name in ("set_registered_model_alias", "set_model_version_tag"):
            patch.setattr(registry.client, name, dying(getattr(registry.client, name)))
        registry.enter(BETTER)
    assert verdict_on(registry.client, registry[2]) is None
    verdict = judge(registry.client, registry[2], lambda champion: BETTER)
    assert (verdict.outcome, verdict.reason, registry.champion) == ("promoted", "Better.", 2)


def test_every_past_champion_and_the_last_five_rejected_keep_their_weights(registry):
    for scores in (BETTER, WORSE, WORSE, WORSE, BETTER, *[WORSE] * 6):
        registry.enter(scores)
    promote(registry.client, registry[2])
    promote(registry.client, registry[5])
    registry.client.set_registered_model_alias(registry.name, "mine", "3")
    before = {number: registry[number] for number in range(1, 12)}
    assert prune_versions(registry.client, registry.name, Retention()) == [4, 6]
    assert [number for number, version in before.items() if not folder_of(version.source).exists()] == [4, 6]
    assert registry.client.get_run(before[4].run_id).data.tags["lmkiln.verdict"].startswith("Worse")
    assert prune_versions(registry.client, registry.name, Retention(keep_champions=1, keep_rejected=1)) == [
        1,
        7,
        8,
        9,
        10,
    ]
    assert int(registry.add().version) == 12
