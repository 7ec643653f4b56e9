"""One rank's work on a job, from the plan to the saved model."""

import math
import statistics
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from threading import Event as Flag

from lmkiln.data.batching import TrainingSet
from lmkiln.data.mixing import MixedSet, open_split
from lmkiln.data.tokens import TokenFiles, Tokens, open_desirable
from lmkiln.models.devices import Hardware
from lmkiln.runtime.errors import KilnError
from lmkiln.store.artifact import Counts
from lmkiln.store.disk_space import needing_room
from lmkiln.store.opening import open_store
from lmkiln.training.checkpoint_store import remove_checkpoints
from lmkiln.training.distributed import Ranks
from lmkiln.training.initialisation import save_adapted, save_weights
from lmkiln.training.job import Events, Job, Plan
from lmkiln.training.loop import Loop
from lmkiln.training.memory import release_unused
from lmkiln.training.objectives import NEXT_TOKEN, choose_objective
from lmkiln.training.plan import make_plan, with_timed_steps
from lmkiln.training.preferences import require_both_labels, score_reference, stored_reference
from lmkiln.training.throughput import announce
from lmkiln.training.trainer import Trainer
from lmkiln.training.validation import Validation

PROBE_SECONDS = 2
# The rest goes to held-out scores, samples and checkpoints.
SHARE_IN_STEPS = 0.95


def steps_in(seconds: float, trainer: Trainer) -> int:
    _timed_step(trainer, 0)
    timings = []
    for index in count(1):
        timings.append(_timed_step(trainer, index))
        if trainer.ranks.from_first(sum(timings) >= min(PROBE_SECONDS, seconds / 10)):
            break
    return trainer.ranks.from_first(max(1, int(SHARE_IN_STEPS * seconds / statistics.median(timings))))


def _timed_step(trainer: Trainer, index: int) -> float:
    """On a CPU a large step takes minutes, so only some of its passes are run."""
    work = replace(trainer.prepare(index), index=0)
    passes = work.batches[:3] if trainer.ranks.device.type == "cpu" else work.batches
    if step := work.preferences:
        mismatches = step.mismatches[: math.ceil(len(step.mismatches) * len(passes) / len(work.batches))]
        work = replace(work, preferences=replace(step, mismatches=mismatches))
    started = time.perf_counter()
    trainer.step(replace(work, batches=passes)).tolist()
    return (time.perf_counter() - started) * len(work.batches) / len(passes)


def run_job(job: Job, ranks: Ranks, events: Events, stop_asked: Flag) -> Counts:
    with needing_room(open_store().root):
        return _run_job(job, ranks, events, stop_asked)


def _run_job(job: Job, ranks: Ranks, events: Events, stop_asked: Flag) -> Counts:
    if not (artifact := open_store().local.find(*job.tokens)):
        raise KilnError("The tokens have gone from the store, or are damaged. Run the same command again.")
    tokens, holdout = _splits(TokenFiles.of(artifact), job, events)
    if len(set(ranks.from_each(job.key))) > 1:
        raise KilnError("The hosts differ in their data or their recipe. Give all of them the same.")
    if job.scores_reference:
        plan = ranks.from_first(make_plan(job, tokens, Hardware(ranks.device, ranks.count), events.note))
        forward = Trainer(job, plan, tokens, ranks).forward
        return score_reference(job, plan, (tokens, holdout), forward, events, stop_asked)
    plan = _agreed_plan(job, tokens, ranks, events)
    trainer = Trainer(job, plan, tokens, ranks)
    loop = Loop(trainer, Validation(trainer, holdout, events), events, stop_asked)
    announce(trainer, events, loop.standing.step)
    standing, best = loop.run()
    ranks.part()
    counts = {
        "plan": plan.model_dump(),
        "device": trainer.hardware.name,
        "steps": standing.step,
        "best_step": standing.best_step,
        "too_long": trainer.data.too_long,
        "train_seconds": standing.seconds,
        "examples_per_second": standing.step * plan.batch_size / standing.seconds,
        "tokens_per_second": standing.tokens / standing.seconds,
        "history": standing.history,
    }
    if isinstance(trainer.data, MixedSet):
        counts["tokens_by_part"] = trainer.data.tokens_by_part(standing.step * plan.batch_size, job.train_config.seed)
    if ranks.is_first and job.shape.lora:
        # Merging maps the base anew, so the one that trained makes room.
        del loop, trainer
        release_unused()
        save_adapted(best, job, tokens)
    elif ranks.is_first:
        save_weights(trainer.model, best, job)
    return counts


def _splits(files: TokenFiles, job: Job, events: Events) -> tuple[Tokens, Tokens]:
    tokens, holdout = open_split(files, "train"), open_split(files, "holdout")
    if files.feedback == "none":
        return tokens, holdout
    if choose_objective(job.train_config, files.feedback, job.fine_tunes) != NEXT_TOKEN:
        require_both_labels(tokens, holdout)
        return tokens, holdout
    good, held_out = open_desirable(files, "train"), open_desirable(files, "holdout")
    if not (len(good) and len(held_out)):
        raise KilnError(
            f"{len(good):,} chats to train on and {len(held_out):,} held-out ones have the label true, and each side "
            "needs some. Add chats with good answers, or change data.holdout.fraction."
        )
    bad = "rejected answers" if files.feedback == "pairs" else "chats with the label false"
    events.note(f"With {NEXT_TOKEN}, the {len(tokens) - len(good):,} {bad} are left out, as they are of every score.")
    return good, held_out


def _agreed_plan(job: Job, tokens: Tokens, ranks: Ranks, events: Events) -> Plan:
    """Every rank reads it from the store, which shows that each could read a checkpoint too."""
    if not ranks.from_first(ranks.is_first and _stored_plan(job) is not None):
        made = _new_plan(job, tokens, ranks, events)
        if ranks.is_first:
            _store_plan(job, made)
        ranks.wait_for_all()
    plans = ranks.from_each(_stored_plan(job))
    if not plans[0] or any(plan != plans[0] for plan in plans):
        raise KilnError(
            "The hosts do not share a store. Set LMKILN_STORE to one bucket or shared folder on all of them."
        )
    return plans[0]


def _stored_plan(job: Job) -> Plan | None:
    stored = open_store().find("job", job.key)
    return Plan.model_validate_json((stored.path / "plan.json").read_bytes()) if stored else None


def _new_plan(job: Job, tokens: Tokens, ranks: Ranks, events: Events) -> Plan:
    plan = make_plan(job, tokens, Hardware(ranks.device, ranks.count), events.note)
    if not job.train_config.minutes:
        return plan
    events.note(f"Timing a few steps, to fit {job.train_config.minutes:g} min.")
    steps = steps_in(job.train_config.minutes * 60, Trainer(job, plan, tokens, ranks))
    release_unused()  # or that trainer's model would still be in memory beside the next
    if job.reference and (rows := stored_reference(job).train_rows) < len(TrainingSet(tokens, plan.context_length)):
        steps = min(steps, rows // plan.batch_size)
    return with_timed_steps(plan, job, tokens, steps, events.note)


def _store_plan(job: Job, plan: Plan) -> None:
    def write(out: Path) -> Counts:
        # Checkpoints that followed another plan would not continue this one.
        remove_checkpoints(job.key)
        (out / "plan.json").write_text(plan.model_dump_json(indent=1))
        return {}

    open_store().find_or_build("job", job.key, job.inputs, write)
