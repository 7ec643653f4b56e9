"""The register task. It is an effect, so MLflow is asked whether it is done, not the store."""

from dataclasses import dataclass

from lmkiln.errors import KilnError
from lmkiln.store.artifact import Artifact
from lmkiln.store.folder import open_store
from lmkiln.store.stage import WouldBuild, is_looking_only
from lmkiln.tasks.evaluate import Evaluated
from lmkiln.tasks.stage_task import stage_task


@dataclass(frozen=True)
class Registered:
    run_id: str
    link: str
    version: int
    promoted: bool
    verdict: str
    cached: bool


@stage_task("register", lambda result: f"version {result.version}, {result.verdict}")
def register(result: Evaluated, weights: Artifact, tokens: Artifact, name: str) -> Registered:
    from lmkiln.tracking.client import connection, run_link
    from lmkiln.tracking.promotion import VERDICT_TAG, judge, standing_tags
    from lmkiln.tracking.registry import add_version, champion_of, find_version
    from lmkiln.tracking.results import log_results
    from lmkiln.tracking.runs import find_run

    with open_store().lock("register", name), connection() as client:
        run = find_run(client, name, weights.key)
        known = run and find_version(client, name, result.model, run.info.run_id)
        if is_looking_only() and not known:
            raise WouldBuild("MLflow does not have this model")
        if not run:
            raise KilnError("The MLflow run was deleted while it trained. The same command records it again.")
        if not (version := known):
            log_results(client, run.info.run_id, weights, result.evaluation)
            version = add_version(client, name, run, result.model, standing_tags(result.evaluation, tokens))
        verdict = version.tags.get(VERDICT_TAG) or judge(client, version)
        champion = champion_of(client, name)
    promoted = champion is not None and champion.version == version.version
    return Registered(run.info.run_id, run_link(run), int(version.version), promoted, verdict, cached=bool(known))
