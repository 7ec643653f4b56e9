"""What a step on preferences needs beside its examples: the reference's scores, the labels, and KTO's KL."""

import math
import time
from dataclasses import dataclass, replace
from itertools import islice
from threading import Event as Flag

import numpy as np
import torch

from lmkiln.data.batching import Example, Examples, TrainingSet, cut_to_context, members_of
from lmkiln.data.micro_batches import Batch, Layout
from lmkiln.data.split_rule import SplitName
from lmkiln.data.tokens import Tokens
from lmkiln.models.loss import SummedLoss
from lmkiln.runtime.errors import KilnError
from lmkiln.store.artifact import Counts
from lmkiln.store.opening import open_store
from lmkiln.training.distributed import Ranks
from lmkiln.training.job import Events, Job, Plan
from lmkiln.training.objectives import OBJECTIVES, Feedback
from lmkiln.training.reference import ReferenceScores, reference_scores

OWN, MISMATCHED = 0, 1
# Far from any simple fraction. Files often hold two answers to one prompt side by side, or one in each half.
PARTNER_DISTANCE = (3 - math.sqrt(5)) / 2
ROWS_AT_ONCE = 64
# Of the held-out rows, training scores this share of as many as it trains on.
VALIDATED_SHARE, FEWEST_VALIDATED, MOST_VALIDATED = 0.05, 32, 512
# A pass without gradients takes a third of the time, so this covers what train.minutes will come to.
SHARE_OF_MINUTES = 0.4


@dataclass(frozen=True)
class ForwardPasses:
    """Examples through a model, each rank taking its share."""

    loss: SummedLoss
    layout: Layout
    ranks: Ranks

    def batches(self, examples: Examples) -> list[Batch]:
        batches = self.layout.micro_batches(examples, self.ranks.rank, self.ranks.count)
        return [batch.to(self.ranks.device) for batch in batches]

    @torch.no_grad()
    def log_probs(self, batches: list[Batch], count: int) -> torch.Tensor:
        """Of all `count` examples, on every rank."""
        log_probs, was_training = torch.zeros(count, device=self.ranks.device), self.loss.training
        self.loss.eval()
        with torch.compiler.set_stance("force_eager"):
            for batch in batches:
                log_probs[batch.members] = self.loss(batch, lambda each: each)
        self.loss.train(was_training)
        return self.ranks.sum(log_probs)


@dataclass(frozen=True)
class PreferenceStep:
    feedback: Feedback
    mismatches: list[Batch]
    mismatched_reference: float

    def with_kl(self, passes: ForwardPasses) -> Feedback:
        """Taken before the step's first gradient and over all of it, so that no micro-batch has one of its own."""
        if not self.mismatches:
            return self.feedback
        log_probs = passes.log_probs(self.mismatches, len(self.feedback.reference))
        return replace(self.feedback, kl=(log_probs.mean() - self.mismatched_reference).clamp_min(0))


class PreferenceSet:
    """One split's examples, with the reference's scores."""

    def __init__(self, job: Job, plan: Plan, data: TrainingSet, split_name: SplitName) -> None:
        self.plan, self.data, self.stored = plan, data, stored_reference(job)
        self.reference = np.load(self.stored.path / f"{split_name}.npy", mmap_mode="r")
        self.desirable = data.tokens.desirable
        self.weights = len(self.desirable) / 2 / np.bincount(self.desirable, minlength=2)

    def step(self, numbers: np.ndarray, passes: ForwardPasses) -> PreferenceStep:
        reference, desirable = self.reference[numbers], self.desirable[numbers]
        arrays = reference[:, OWN], desirable, self.weights[desirable.astype(int)].astype(np.float32)
        own, labels, weights = (torch.tensor(array, device=passes.ranks.device) for array in arrays)
        feedback = Feedback(own, labels, weights, self.plan.beta or 0)
        if not OBJECTIVES[self.plan.objective].needs_kl:
            return PreferenceStep(feedback, [], 0)
        batches = passes.batches(mismatched(self.data, numbers))
        return PreferenceStep(feedback, batches, float(reference[:, MISMATCHED].mean()))


def stored_reference(job: Job) -> ReferenceScores:
    if not (job.reference and (found := open_store().find(reference_scores.name, job.reference))):
        raise KilnError("The reference's scores have gone from the store, or are damaged. Run the same command again.")
    return ReferenceScores.of(found)


def mismatched(data: TrainingSet, numbers: np.ndarray) -> Examples:
    """Each prompt with the answer of another example. It is always the same one, so its score can be stored."""
    tokens = data.tokens
    partners = (numbers + max(1, round(PARTNER_DISTANCE * len(tokens)))) % len(tokens)
    both = zip(map(tokens.example, numbers.tolist()), map(tokens.example, partners.tolist()), strict=True)
    return Examples.of([cut_to_context(_with_answer_of(*each), data.context_length) for each in both])


def _with_answer_of(example: Example, partner: Example) -> Example:
    stop, start = example[1].argmax(), partner[1].argmax()
    ids, loss_mask = (np.concatenate([own[:stop], other[start:]]) for own, other in zip(example, partner, strict=True))
    return ids, loss_mask


def validated(holdout: TrainingSet, rows: int) -> np.ndarray:
    """The examples of the rows with the lowest hashes."""
    firsts = (number for number in holdout.tokens.by_hash() if number % holdout.together == 0)
    return members_of(np.fromiter(islice(firsts, rows), np.int64) // holdout.together, holdout.together)


def require_both_labels(tokens: Tokens, holdout: Tokens) -> None:
    good = [int(each.desirable.sum()) for each in (tokens, holdout)]
    counts = f"Of the {len(tokens) + len(holdout):,} chats, {sum(good):,} have the label true"
    if not sum(good):
        raise KilnError(f"{counts}, so nothing shows what to prefer. Add chats with good answers.")
    for count, split, name in zip(good, (tokens, holdout), ("trained on", "held out"), strict=True):
        if count in (0, len(split)):
            raise KilnError(
                f"{counts}, but all {len(split):,} that are {name} have the same one.\n"
                "Add chats with the rarer label, or change data.holdout.fraction."
            )


def score_reference(
    job: Job, plan: Plan, splits: tuple[Tokens, Tokens], passes: ForwardPasses, events: Events, stop_asked: Flag
) -> Counts:
    """Scores the rows that training will come to, in its order, and those that it will be validated on."""
    data, holdout = (TrainingSet(tokens, plan.context_length) for tokens in splits)
    scores = {"train": _unscored(data), "holdout": _unscored(holdout)}
    order = data.numbers(0, min(len(data), plan.steps * plan.batch_size), job.train_config.seed)
    deadline = time.monotonic() + 60 * SHARE_OF_MINUTES * (job.train_config.minutes or math.inf)
    stride, rows = ROWS_AT_ONCE * passes.ranks.count * data.together, 0

    def score(split: TrainingSet, numbers: np.ndarray, into: np.ndarray) -> None:
        if stop_asked.is_set():
            raise KilnError("Scoring the reference was stopped. The same command starts it again.")
        kinds = [
            split.examples(numbers),
            *([mismatched(split, numbers)] if OBJECTIVES[plan.objective].needs_kl else []),
        ]
        for kind, examples in enumerate(kinds):
            into[numbers, kind] = passes.log_probs(passes.batches(examples), len(examples)).cpu().numpy()
        if not np.isfinite(into[numbers, : len(kinds)]).all():
            raise KilnError(f"The base model's scores are not finite in {plan.precision}. Set train.precision=fp32.")

    events.emit("start", step=0, steps=len(order) // data.together, micro_batch_tokens=passes.layout.micro_batch_tokens)
    started = time.monotonic()
    for start in range(0, len(order), stride):
        score(data, numbers := order[start : start + stride], scores["train"])
        rows += len(numbers) // data.together
        seconds = time.monotonic() - started
        events.emit("pace", step=rows, seconds_left=seconds * (len(order) / data.together / rows - 1))
        if passes.ranks.from_first(time.monotonic() > deadline) and rows >= plan.batch_size:
            break
    held_out = validated(holdout, min(MOST_VALIDATED, max(FEWEST_VALIDATED, int(VALIDATED_SHARE * rows))))
    for start in range(0, len(held_out), stride):
        score(holdout, held_out[start : start + stride], scores["holdout"])
    passes.ranks.part()
    if passes.ranks.is_first:
        for split_name, values in scores.items():
            np.save(job.out / f"{split_name}.npy", values)
    sizes = {"train_rows": rows, "holdout_rows": len(held_out) // data.together}
    return sizes | {"train_seconds": seconds}


def _unscored(data: TrainingSet) -> np.ndarray:
    return np.full((len(data.tokens), 2), np.nan, np.float32)
