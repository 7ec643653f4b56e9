"""The held-out score and a sample, taken at intervals while training."""

import math
from collections import defaultdict
from collections.abc import Callable

import torch

from lmkiln.data.batching import TrainingSet
from lmkiln.data.mixing import MixedTokens
from lmkiln.data.tokens import Tokens
from lmkiln.evaluation.generation import continue_prompts
from lmkiln.evaluation.preferences import Preferences
from lmkiln.evaluation.prompts import held_out_prompts
from lmkiln.evaluation.validation_set import SCORED_BYTES, validation_set
from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.encoder import load_encoder
from lmkiln.training.job import Events
from lmkiln.training.preferences import PreferenceSet, validated
from lmkiln.training.trainer import Trainer

# Scoring a token costs a third of training on one, so this share of the tokens takes some 3% of the time.
SCORED_SHARE = 0.1
FEWEST_BYTES = 8192
SAMPLE_TOKENS = 32


class Validation:
    def __init__(self, trainer: Trainer, holdout: Tokens, events: Events) -> None:
        self.trainer, self.events = trainer, events
        self._score = (_preference_scorer if trainer.preferences else _text_scorer)(trainer, holdout)
        context_length = trainer.plan.context_length
        self.prompts = [prompt for prompt in held_out_prompts(holdout, 1) if len(prompt) < context_length]
        self.encoder = load_encoder(trainer.job.tokenizer)

    @torch.no_grad()
    def report(self, step: int) -> float:
        self.trainer.loss.eval()
        # Other shapes would each be compiled anew.
        with torch.compiler.set_stance("force_eager"):
            scores = self._score()
            if not math.isfinite(scores["holdout_loss"]):
                raise KilnError(f"The held-out loss is not finite at step {step}. Try a lower train.lr.")
            self.events.emit("point", step=step, values={f"interim_{name}": value for name, value in scores.items()})
            self.events.emit("samples", step=step, texts=self._sample())
        self.trainer.loss.train()
        return scores["holdout_loss"]

    def _sample(self) -> list[str]:
        """Every rank draws the same, since sharded layers need them all."""
        trainer = self.trainer
        sampling = trainer.job.sampling.model_copy(update={"max_new_tokens": SAMPLE_TOKENS})
        with trainer.ranks.gathered(trainer.loss), trainer.loss.plain_model() as model:
            drawn = continue_prompts(
                model, self.prompts, sampling, trainer.data.tokens.end_id, trainer.plan.context_length, seed=0
            )
        return [self.encoder.decode(prompt + ids) for prompt, ids in zip(self.prompts, drawn, strict=True)]


def _text_scorer(trainer: Trainer, holdout: Tokens) -> Callable[[], dict[str, float]]:
    plan, data = trainer.plan, trainer.data
    bytes_between = plan.evaluate_every * plan.batch_size * data.tokens.total_text_bytes / len(data)
    scored_bytes = min(SCORED_BYTES, max(FEWEST_BYTES, int(SCORED_SHARE * bytes_between)))
    parts = [(holdout, 1.0)]
    if isinstance(holdout, MixedTokens):
        parts = [(part, holdout.shares[name]) for name, part in holdout.parts.items() if len(part)]
    texts = [
        (validation_set(part, plan.context_length, math.ceil(share * scored_bytes)), share) for part, share in parts
    ]

    def score() -> dict[str, float]:
        scores: dict[str, float] = defaultdict(float)
        for text, share in texts:
            summed = torch.stack([trainer.loss(batch) for batch in trainer.forward.batches(text.examples)]).sum()
            for name, value in text.scores(trainer.ranks.sum(summed).item()).items():
                scores[name] += share * value
        return scores

    return score


def _preference_scorer(trainer: Trainer, holdout: Tokens) -> Callable[[], dict[str, float]]:
    """The loss is the objective's own, and so that chooses the weights that are kept."""
    data, passes = TrainingSet(holdout, trainer.plan.context_length), trainer.forward
    preferences = PreferenceSet(trainer.job, trainer.plan, data, "holdout")
    numbers = validated(data, preferences.stored.holdout_rows)

    def score() -> dict[str, float]:
        log_probs = passes.log_probs(passes.batches(data.examples(numbers)), len(numbers))
        feedback = preferences.step(numbers, passes).with_kl(passes)
        rewards, desirable = (log_probs - feedback.reference).cpu().numpy(), preferences.desirable[numbers]
        ranked = (
            Preferences.of_pairs(rewards[desirable], rewards[~desirable])
            if holdout.feedback == "pairs"
            else Preferences.of_marks(rewards, desirable)
        )
        loss = trainer.objective.losses(log_probs, feedback).mean().item()
        return {"holdout_loss": loss} | (ranked.metrics if ranked else {})

    return score
