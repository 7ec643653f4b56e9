"""Whether a new version becomes the champion, the record of why, and which versions keep their weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from mlflow import MlflowClient
from mlflow.entities import RunTag
from mlflow.entities.model_registry import ModelVersion

from lmkiln.evaluation.comparison import NotComparable
from lmkiln.evaluation.gate import Finding
from lmkiln.recipe.schema import Retention
from lmkiln.store.opening import open_store
from lmkiln.tracking.description import describe_run, describe_version
from lmkiln.tracking.lineage import add_baselines
from lmkiln.tracking.parents import is_in_use
from lmkiln.tracking.registry import (
    BASELINES,
    CHAMPION,
    MODEL_ID_TAG,
    WEIGHTS_TAG,
    champion_of,
    drop_part,
    remove_version,
    versions_of,
)
from lmkiln.tracking.review import Headline

OUTCOME_TAG = "lmkiln.outcome"
VERDICT_TAG = "lmkiln.verdict"
AGAINST_TAG = "lmkiln.against"
OVERRIDE_TAG = "lmkiln.override"
GATE_TAG = "lmkiln.gate"
ROLLED_BACK_TO = "Rolled back to version"
CROWNED_TAG = "lmkiln.has_been_champion"
# On the registered model and by the weights, so that it outlives the version and holds for any copy of it.
ROLLED_BACK = "lmkiln.rolled_back."
Outcome = Literal["promoted", "rejected", "held"]
# Holds the candidate against a champion, or with None against the model that it started from.
Contest = Callable[[ModelVersion | None], Finding]

PRUNED_TAG = "lmkiln.pruned"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str
    champion: ModelVersion | None
    """The version that it was held against, unless that has been pruned."""


def verdict_on(client: MlflowClient, version: ModelVersion) -> Verdict | None:
    """A version is judged once."""
    return _stored(client, version, version.tags[OUTCOME_TAG]) if OUTCOME_TAG in version.tags else None


def verdict_stands(client: MlflowClient, version: ModelVersion, gate: str) -> bool:
    """It is the champion, or was rolled back, or lost to the present champion at this same `gate`."""
    champion = _number(champion_of(client, version.name))
    if champion == _number(version) or _rollback_tag(version) in client.get_registered_model(version.name).tags:
        return True
    judged = [version.tags.get(tag, "") for tag in (OUTCOME_TAG, AGAINST_TAG, GATE_TAG)]
    return judged in (["rejected", champion, gate], ["held", champion, gate])


def judge(client: MlflowClient, candidate: ModelVersion, contest: Contest) -> Verdict:
    """Promote it if it has earned that. Its outcome is written last, so a run that is killed here judges again."""
    champion = champion_of(client, candidate.name)
    if champion and champion.version == candidate.version:
        verdict = _stored(client, candidate, "promoted")
    else:
        verdict = _decide(client, candidate, champion, contest)
        # Scoring takes a while, and another machine or MLflow's own pages may have moved the alias meanwhile.
        if _number(champion_of(client, candidate.name)) != _number(champion):
            return judge(client, candidate, contest)
        _tag(client, candidate, {VERDICT_TAG: verdict.reason, AGAINST_TAG: _number(champion)})
        if verdict.outcome == "promoted":
            _crown(client, candidate, champion)
    _tag(client, candidate, {VERDICT_TAG: verdict.reason, OUTCOME_TAG: verdict.outcome})
    return verdict


def promote(client: MlflowClient, chosen: ModelVersion) -> list[int]:
    """By hand, whatever the scores. Gives the versions that this rolls back."""
    with open_store().lock("register", chosen.name):
        champion, rolled_back = champion_of(client, chosen.name), []
        if not champion or champion.version != chosen.version:
            _mark_as_champion(client, champion)
            rolled_back = _note_rollbacks(client, chosen)
            client.delete_registered_model_tag(chosen.name, _rollback_tag(chosen))
            # The count of small losses starts again.
            drop_part(client, chosen, BASELINES)
            _crown(client, chosen, None)
            instead = f", in place of version {champion.version}" if champion else ""
            _override(client, chosen, f"Promoted by hand{instead}")
    return rolled_back


def _decide(
    client: MlflowClient,
    candidate: ModelVersion,
    champion: ModelVersion | None,
    contest: Contest,
) -> Verdict:
    if champion:
        # The alias may have been moved back in MLflow's own pages.
        _note_rollbacks(client, champion, but=candidate)
    by_hand = f"`lmkiln promote {candidate.name} {candidate.version}` overrides this."
    if twin := client.get_registered_model(candidate.name).tags.get(_rollback_tag(candidate)):
        return Verdict("rejected", f"It has the weights of version {twin}, which was rolled back. {by_hand}", champion)
    if champion and champion.tags.get(WEIGHTS_TAG) == candidate.tags[WEIGHTS_TAG]:
        return Verdict("rejected", f"It has the same weights as version {champion.version}. {by_hand}", champion)
    try:
        finding = contest(champion)
    except NotComparable as obstacle:
        finding = Finding(False, f"It cannot be compared with version {_number(champion)}: {obstacle}.")
    if finding.wins and finding.waits:
        waiting = f"With gate.promote: manual, it waits for `lmkiln promote {candidate.name} {candidate.version}`."
        return Verdict("held", f"{finding.reason} {waiting}", champion)
    if finding.wins:
        if finding.baselines:
            add_baselines(client, candidate, list(finding.baselines))
        return Verdict("promoted", finding.reason, champion)
    return Verdict("rejected", f"{finding.reason} {by_hand}", champion)


def _note_rollbacks(client: MlflowClient, champion: ModelVersion, but: ModelVersion | None = None) -> list[int]:
    """A version has been rolled back if it was the champion, and an older one is now."""
    marks, noted = client.get_registered_model(champion.name).tags, []
    for version in versions_of(client, champion.name, f"tags.`{CROWNED_TAG}` = 'true'"):
        is_later = int(version.version) > int(champion.version) and not (but and but.version == version.version)
        if is_later and _rollback_tag(version) not in {*marks, _rollback_tag(champion)}:
            _override(client, version, f"{ROLLED_BACK_TO} {champion.version}")
            client.set_registered_model_tag(champion.name, _rollback_tag(version), str(version.version))
            noted.append(int(version.version))
    return noted


def _override(client: MlflowClient, version: ModelVersion, decision: str) -> None:
    """A person's decision heads the version and its run, with the gate's verdict behind it."""
    outcome, reason = version.tags.get(OUTCOME_TAG), version.tags.get(VERDICT_TAG, "").partition(" `lmkiln promote ")[0]
    headline = Headline(decision, f"At the gate, version {version.version} was {outcome}. {reason}" if outcome else "")
    _tag(client, version, {OVERRIDE_TAG: f"{decision}."})
    describe_version(client, version, headline)
    if _has_run(client, version):
        describe_run(client, version.run_id, headline)


def _number(version: ModelVersion | None) -> str:
    return str(version.version) if version else ""


def _rollback_tag(version: ModelVersion) -> str:
    return f"{ROLLED_BACK}{version.tags.get(WEIGHTS_TAG, version.version)}"


def _crown(client: MlflowClient, chosen: ModelVersion, displaced: ModelVersion | None) -> None:
    _mark_as_champion(client, displaced)
    _mark_as_champion(client, chosen)
    client.set_registered_model_alias(chosen.name, CHAMPION, chosen.version)


def _mark_as_champion(client: MlflowClient, version: ModelVersion | None) -> None:
    if version and CROWNED_TAG not in version.tags:
        client.set_model_version_tag(version.name, version.version, CROWNED_TAG, "true")


def _stored(client: MlflowClient, version: ModelVersion, outcome: Outcome) -> Verdict:
    against = version.tags.get(AGAINST_TAG)
    rivals = versions_of(client, version.name, f"version_number = {against}") if against else []
    return Verdict(outcome, version.tags.get(VERDICT_TAG, "Promoted by hand."), next(iter(rivals), None))


def _tag(client: MlflowClient, version: ModelVersion, tags: dict[str, str]) -> None:
    tag_run_of(client, version, tags)
    for name, value in tags.items():
        client.set_model_version_tag(version.name, version.version, name, value)


def tag_run_of(client: MlflowClient, version: ModelVersion, tags: dict[str, str]) -> None:
    if _has_run(client, version):
        client.log_batch(version.run_id, tags=[RunTag(name, value) for name, value in tags.items()])


def _has_run(client: MlflowClient, version: ModelVersion) -> bool:
    """MLflow refuses tags for a run that was deleted, and its version may well live on."""
    return bool(version.run_id) and client.get_run(version.run_id).info.lifecycle_stage == "active"


def prune_versions(client: MlflowClient, name: str, retention: Retention) -> list[int]:
    """Gives those that went. One stays if it has an alias, is another model's base, or someone else registered it."""
    with open_store().lock("register", name):
        aliases = {alias: str(number) for alias, number in client.get_registered_model(name).aliases.items()}
        ours = [
            version
            for version in versions_of(client, name)
            if MODEL_ID_TAG in version.tags and str(version.version) != aliases.get(CHAMPION)
        ]
        surplus = [
            *_but_last([version for version in ours if CROWNED_TAG in version.tags], retention.keep_champions),
            *_but_last([version for version in ours if CROWNED_TAG not in version.tags], retention.keep_rejected),
        ]
        going = [
            version
            for version in surplus
            if str(version.version) not in aliases.values() and not is_in_use(client, version)
        ]
        for version in going:
            tag_run_of(client, version, {PRUNED_TAG: "true"})
            remove_version(client, version)
    return sorted(int(version.version) for version in going)


def _but_last(versions: list[ModelVersion], count: int | None) -> list[ModelVersion]:
    return [] if count is None else versions[::-1][count:]
