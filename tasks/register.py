"""The register task, with the gate. It is an effect, so MLflow is asked whether it is done, not the store."""

from dataclasses import dataclass
from functools import partial

from lmkiln.errors import KilnError
from lmkiln.recipe.schema import Recipe
from lmkiln.store.artifact import Artifact
from lmkiln.store.opening import open_store
from lmkiln.store.stage import WouldBuild, is_looking_only
from lmkiln.tasks.download import Inputs
from lmkiln.tasks.evaluate import Evaluated
from lmkiln.tasks.requests import gate_request, request_tag, standing_tag
from lmkiln.tasks.review import record_verdict
from lmkiln.tasks.stage_task import stage_task


@dataclass(frozen=True)
class Registered:
    run_id: str
    link: str
    version: int
    outcome: str
    verdict: str
    champion: int | None
    """The version that has the alias now."""
    cached: bool

    @property
    def promoted(self) -> bool:
        return self.champion == self.version


@stage_task("register", lambda result: f"version {result.version}, {result.outcome}")
def register(result: Evaluated, weights: Artifact, tokenizer: Artifact, spec: Recipe, inputs: Inputs) -> Registered:
    from lmkiln.tasks.gate import contest, enter
    from lmkiln.tracking.client import connection, run_link
    from lmkiln.tracking.promotion import judge, verdict_on, verdict_stands
    from lmkiln.tracking.registry import champion_of, find_version
    from lmkiln.tracking.runs import find_run

    with open_store().lock("register", spec.name), connection() as client:
        run = find_run(client, spec.name, weights.key)
        version = run and find_version(client, spec.name, result.model, run.info.run_id)
        earlier = version and verdict_on(client, version)
        if earlier and not verdict_stands(client, version, gate_request(spec)):
            version = earlier = None
        if is_looking_only() and not earlier:
            raise WouldBuild("MLflow has no verdict on this model")
        if not run:
            raise KilnError("The MLflow run was deleted while it trained. The same command records it again.")
        version = version or enter(client, run, result, weights, tokenizer, spec, inputs)
        against = partial(contest, client, version, result, tokenizer.counts["vocab_size"], spec, inputs)
        verdict = earlier or judge(client, version, against)
        champion = champion_of(client, spec.name)
        standing = (int(version.version), verdict.outcome, verdict.reason, champion and int(champion.version))
        registered = Registered(run.info.run_id, run_link(run), *standing, cached=bool(earlier))
        if not earlier:
            _announce(spec.name, registered)
        record_verdict(version, verdict)
        judged = standing_tag(registered.champion)
        if not is_looking_only() and run.data.tags.get(request := request_tag(spec, inputs)) != judged:
            client.set_tag(run.info.run_id, request, judged)
    return registered


def _announce(name: str, registered: Registered) -> None:
    from prefect.events import emit_event

    from lmkiln.services.prefect_http import model_event

    emit_event(**model_event(name, registered.outcome, registered.version, registered.verdict, registered.link))
