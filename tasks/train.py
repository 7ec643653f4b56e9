"""The train task: the train stage, inside its MLflow run."""

import logging

from lmkiln.recipe.schema import Recipe
from lmkiln.recipe.training import Execution
from lmkiln.store.artifact import Artifact
from lmkiln.store.keys import Unhashed
from lmkiln.store.opening import open_store
from lmkiln.store.stage import is_looking_only
from lmkiln.tasks.download import Inputs
from lmkiln.tasks.review import tracked
from lmkiln.tasks.run_description import describe_run, link_from_prefect
from lmkiln.tasks.stage_task import stage_task
from lmkiln.training.kept import forget_checkpoints
from lmkiln.training.launcher import Listener
from lmkiln.training.stage import Surroundings, TrainingInputs
from lmkiln.wording import counted, spoken_duration

log = logging.getLogger(__name__)


def _describe(weights: Artifact) -> str:
    counts = weights.counts
    best = "" if counts["best_step"] == counts["steps"] else f"; step {counts['best_step']:,} scored best"
    speed = f"{counts['examples_per_second']:,.1f} examples and {counts['tokens_per_second']:,.0f} tokens a second"
    return f"{counted(counts['steps'], 'step')} in {spoken_duration(counts['train_seconds'])}, {speed}{best}"


@stage_task("train", _describe)
def train(tokens: Artifact, tokenizer: Artifact, inputs: Inputs, spec: Recipe, data_report: str) -> Artifact:
    hashed = TrainingInputs.of(tokens, tokenizer, inputs.model, spec)
    key = hashed.key

    def build(listen: Listener) -> Artifact:
        return hashed.stage(*hashed, Unhashed(Surroundings(spec.train.part(Execution), spec.sampling, listen)))

    if is_looking_only():
        return build(print)

    from lmkiln.tracking.abandoned import close_abandoned_runs
    from lmkiln.tracking.claims import Claim, ending_as_the_block_does, holding
    from lmkiln.tracking.client import connection, run_link
    from lmkiln.tracking.curves import sending_curves
    from lmkiln.tracking.results import log_start
    from lmkiln.tracking.runs import find_run
    from lmkiln.tracking.system import reading_the_machine

    close_abandoned_runs()
    current, claim = tracked.get(), Claim(spec.name, key)
    current.endings.enter_context(holding(claim))
    with connection() as client:
        current.run = run = find_run(client, spec.name, key)
    if run and run.info.status == "FINISHED" and (weights := open_store().find("train", key)):
        link_from_prefect(run_link(run))
        return weights
    current.endings.enter_context(ending_as_the_block_does(claim))
    current.run = run = log_start(claim, describe_run(spec, inputs, tokenizer, tokens, data_report))
    link_from_prefect(run_link(run))
    log.info("Curves: %s", run_link(run))
    with sending_curves(run.info.run_id) as listen, reading_the_machine(listen, run.info.start_time / 1000):
        weights = build(listen)
        for event in weights.counts["history"] if weights.cached else []:
            listen(event)
    forget_checkpoints(key)
    return weights
