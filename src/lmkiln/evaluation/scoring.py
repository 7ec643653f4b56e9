"""A model's loss on each held-out row, in its own template, tokens and context."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from transformers import PreTrainedModel

from lmkiln.data.arrays import as_numpy
from lmkiln.data.batching import Example, Examples
from lmkiln.data.chats import MESSAGES, feedback_of
from lmkiln.data.examples import ChatExamples, encode_examples, learned_texts
from lmkiln.data.micro_batches import Batch
from lmkiln.data.templates import PromptFormat, opening_id
from lmkiln.evaluation.comparison import SCORE
from lmkiln.evaluation.validation_set import windows
from lmkiln.models.kernels import fuse_activations, quick_fp32
from lmkiln.models.loss import SummedLoss, hidden_states, target_log_probs
from lmkiln.models.probe import fast_path_obstacle
from lmkiln.runtime.progress import progress
from lmkiln.tokenizer.encoder import Encoder

TOKENS_PER_PASS = 4096
LOGITS_AT_ONCE = 2**25


def framed_rows(
    rows: pa.RecordBatch, encoder: Encoder, prompt_format: PromptFormat, context_length: int, desirable: bool = True
) -> tuple[list[list[Example]], list[int]]:
    """Each row's windows, and the bytes that its tokens do not give back.

    Every token is predicted once whatever the context, so that a short one cannot win by being asked less.
    A chat may have several examples. Only those that are `desirable` are given, or only the others.
    """
    prompt_format = replace(prompt_format, is_chat=MESSAGES in rows.schema.names)
    encoded = encode_examples(rows, np.arange(len(rows)), encoder, prompt_format)
    examples = encoded.each()
    in_text = np.split(encoded.in_text(), encoded.offsets[1:-1])
    texts = [ids[marks] for (ids, _), marks in zip(examples, in_text, strict=True)]
    if prompt_format.template and not prompt_format.is_chat:
        examples = list(map(_ended_if, examples, as_numpy(rows["closes"])))
    said = learned_texts(encoded.pieces, encoder) if isinstance(encoded, ChatExamples) else rows["text"].to_pylist()
    framed: list[list[Example]] = [[] for _ in range(len(rows))]
    lost = [0] * len(rows)
    for number in np.flatnonzero(encoded.desirable == desirable):
        row = encoded.first_rows[number]
        framed[row] += windows(*examples[number], opening_id(encoder), context_length)
        lost[row] += _lost_bytes(said[number], texts[number], encoder)
    return framed, lost


def _ended_if(example: Example, closes: bool) -> Example:
    """A template always adds the end token, but a passage from within a document has none to predict."""
    ids, loss_mask = example
    return example if closes else (ids[:-1], loss_mask[:-1])


def _lost_bytes(text: str, ids: np.ndarray, encoder: Encoder) -> int:
    """Whatever the cause: an unknown token, a dropped character, or one that a normalizer changed."""
    decoded = encoder.decode(ids[ids != encoder.unknown_id])
    if text in decoded:
        return 0
    missing = Counter(text.strip()) - Counter(decoded)
    return sum(len(character.encode()) * count for character, count in missing.items())


class Scorer:
    """In fp32, so that a score is the model's own and not the device's. The model can no longer generate."""

    def __init__(
        self, model: PreTrainedModel, encoder: Encoder, prompt_format: PromptFormat, context_length: int
    ) -> None:
        self.encoder, self.prompt_format, self.context_length = encoder, prompt_format, context_length
        fuse_activations(model)
        self.loss = SummedLoss(model.eval(), fast=not fast_path_obstacle(model, context_length))
        self.layout = self.loss.layout(prompt_format.prompted, TOKENS_PER_PASS)

    def framed(self, rows: pa.RecordBatch) -> tuple[list[list[Example]], list[int]]:
        return framed_rows(rows, self.encoder, self.prompt_format, self.context_length)

    def scores(self, rows: pa.RecordBatch) -> np.ndarray:
        scores = np.zeros(len(rows), SCORE)
        windows, scores["lost_bytes"] = self.framed(rows)
        if feedback_of(rows) != "none":
            # In one go, so that a pair's prompt is computed once.
            windows += framed_rows(rows, self.encoder, self.prompt_format, self.context_length, desirable=False)[0]
        nats, tokens = self.summed_losses(windows)
        scores["nats"], scores["tokens"] = nats[: len(rows)], tokens[: len(rows)]
        scores["rejected_nats"][: len(nats) - len(rows)] = nats[len(rows) :]
        return scores

    @torch.no_grad()
    def summed_losses(self, groups: Sequence[Sequence[Example]]) -> np.ndarray:
        """Each group's loss, and below it how many tokens that is of."""
        examples, device = Examples.of([example for group in groups for example in group]), self.loss.model.device
        owners = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        sums = np.zeros((2, len(groups)))
        with quick_fp32(device), progress("Scoring", examples.supervised, "tokens") as work:
            for batch in self.layout.micro_batches(examples):
                of_group = owners[batch.members[batch.targets.owners].numpy()]
                losses = self._target_losses(batch.to(device))
                sums += [np.bincount(of_group, weights, len(groups)) for weights in (losses.cpu().numpy(), None)]
                work.advance(len(of_group))
        return sums

    def _target_losses(self, batch: Batch) -> torch.Tensor:
        model, targets = self.loss.model, batch.targets
        if self.loss.fast:
            states, head = hidden_states(model, batch), self.loss.logits
        else:
            states, head = model(input_ids=batch.ids, use_cache=False).logits.flatten(0, 1), torch.nn.Identity()
        return -target_log_probs(
            states[targets.places], head, targets, max(1, LOGITS_AT_ONCE // self.encoder.vocab_size)
        )
