"""Whether a new version becomes the champion."""

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from lmkiln.store.artifact import Artifact
from lmkiln.tracking.registry import CHAMPION, champion_of

SCORE_TAG = "holdout_bits_per_byte"
TOKENS_TAG = "lmkiln.tokens"
VERDICT_TAG = "lmkiln.verdict"


def standing_tags(evaluation: Artifact, tokens: Artifact) -> dict[str, str]:
    """What a version carries to be judged by."""
    return {SCORE_TAG: repr(evaluation.counts[SCORE_TAG]), TOKENS_TAG: tokens.checksum}


def judge(client: MlflowClient, candidate: ModelVersion) -> str:
    """Promote it if it has earned that, and record why or why not."""
    wins, verdict = _compare(candidate, champion_of(client, candidate.name))
    if wins:
        promote(client, candidate)
    client.set_model_version_tag(candidate.name, candidate.version, VERDICT_TAG, verdict)
    return verdict


def promote(client: MlflowClient, chosen: ModelVersion) -> None:
    client.set_registered_model_alias(chosen.name, CHAMPION, chosen.version)


def _compare(candidate: ModelVersion, champion: ModelVersion | None) -> tuple[bool, str]:
    if not champion or champion.version == candidate.version:
        return True, "promoted, as there was no champion"
    if champion.tags.get(TOKENS_TAG) != candidate.tags[TOKENS_TAG]:
        command = f"lmkiln promote {candidate.name} {candidate.version}"
        return False, f"not promoted: champion {champion.version} was scored on other data; `{command}` promotes it"
    ours, theirs = (float(each.tags[SCORE_TAG]) for each in (candidate, champion))
    scores = f"{ours:.4f} bits per byte against {theirs:.4f} for version {champion.version}"
    return ours < theirs, f"promoted: {scores}" if ours < theirs else f"not promoted: {scores}"
