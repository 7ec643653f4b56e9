"""Several parts as one training set. A weight is a share of the trained tokens, and changes only the order.

Each part is an endless run of its own shuffled epochs. A row is due when its part's tokens so far, over the part's
share, say so, and the rows of all the parts are taken as they fall due. So step n needs no stored position either.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from lmkiln.data.batching import MOST_KEPT, Examples, TrainingSet, shuffled
from lmkiln.data.counts import sum_counts
from lmkiln.data.split_rule import SPLITS, SplitName
from lmkiln.data.templates import load_prompt_format
from lmkiln.data.tokens import TokenFiles, Tokens, open_tokens
from lmkiln.runtime.errors import KilnError
from lmkiln.store.artifact import Composite
from lmkiln.store.stage import stage

MIX_FILE = "mix.json"
SUMMED = ("documents", "train_tokens", "holdout_tokens", "train_text_bytes", "holdout_text_bytes")


def lead_part(parts: Mapping[str, TokenFiles]) -> str:
    """The model takes its way of being prompted from this one: the first with chats, or else the first."""
    return next((name for name, tokens in parts.items() if tokens.is_chat), next(iter(parts)))


@stage("mix", version=1, result=TokenFiles)
def mixed_tokens(
    weighted: list[tuple[str, TokenFiles, float]], whole: TokenFiles | None = None, *, out: Path
) -> Composite:
    """Of each part, its name, its tokens and its weight. If they were cut from a `whole`, that knows their format."""
    parts = {name: tokens for name, tokens, _ in weighted}
    if judged := [name for name, tokens in parts.items() if tokens.feedback != "none"]:
        raise KilnError(
            f"data.mix.{judged[0]} holds preferences, which are learned with an objective of their own. "
            "Train on them in a second recipe, whose model.pretrained is this one."
        )
    lead = whole or parts[lead_part(parts)]
    chats = [tokens for tokens in parts.values() if tokens.is_chat]
    prompt_format = load_prompt_format(lead.path)
    is_shared = all(load_prompt_format(tokens.path).system == prompt_format.system for tokens in chats)
    (prompt_format if is_shared or whole else replace(prompt_format, system=None)).save(out)
    total = sum(weight for *_, weight in weighted)
    shares = [[name, weight / total] for name, _, weight in weighted]
    (out / MIX_FILE).write_text(json.dumps({"format": 1, "shares": shares}))
    alike = [tokens for tokens in parts.values() if tokens.prompted == lead.prompted]
    counts = lead.counts | {
        **sum_counts({name: tokens.counts[name] for name in SUMMED} for tokens in parts.values()),
        "longest": {split_name: max(tokens.longest[split_name] for tokens in alike) for split_name in SPLITS},
        "template_uses": whole.template_uses if whole else sum_counts(tokens.template_uses for tokens in chats),
        "shares": shares,
    }
    return Composite(counts, tuple(parts.values()))


class MixedTokens(Tokens):
    """One split of a mix. Its sizes are those of an epoch, which ends when the first part has been seen once."""

    def __init__(self, mix: TokenFiles, split_name: SplitName) -> None:
        files = dict(zip((name for name, _ in mix.shares), map(TokenFiles.of, mix.parts), strict=True))
        super().__init__(files[lead_part(files)], split_name)
        self.parts = {name: Tokens(each, split_name) for name, each in files.items()}
        self.shares, self._lead = dict(mix.shares), self.parts[lead_part(files)]
        self.longest = mix.longest[split_name]
        present = [(part, self.shares[name]) for name, part in self.parts.items() if part.stream_length]
        self.stream_length = round(min(part.stream_length / share for part, share in present))
        bytes_per_token = sum(share * part.total_text_bytes / part.stream_length for part, share in present)
        self.total_text_bytes = round(self.stream_length * bytes_per_token)

    def __len__(self) -> int:
        return sum(len(part) for part in self.parts.values() if part.prompted == self.prompted)

    def count_longer(self, length: int) -> int:
        return sum(part.count_longer(length) for part in self.parts.values() if part.prompted)

    def count_unlearned(self, length: int) -> int:
        return sum(part.count_unlearned(length) for part in self.parts.values() if part.prompted)

    def by_hash(self) -> Iterator[int]:
        """Of the lead part, as are the examples."""
        return self._lead.by_hash()


class _Timeline:
    """When each row of one part falls due: at its middle, counted in tokens of the whole mix."""

    def __init__(self, data: TrainingSet, share: float, seed: int) -> None:
        self.data, self.share, self.seed, self.count = data, share, seed, len(data)
        tokens, width = data.tokens, data.context_length
        # Among very many rows, their lengths even out.
        self._lengths = None
        if self.count <= MOST_KEPT:
            whole = tokens.lengths() - 1 if tokens.prompted else tokens.stream_length - width * np.arange(self.count)
            self._lengths = np.minimum(whole, width)
        self.epoch_tokens = tokens.stream_length if self._lengths is None else int(self._lengths.sum())
        self._ends = lru_cache(4)(self._ends_in)

    def tokens_before(self, place: int) -> float:
        epoch, within = divmod(place, self.count)
        if self._lengths is None:
            return place * self.epoch_tokens / self.count
        return epoch * self.epoch_tokens + (int(self._ends(epoch)[within - 1]) if within else 0)

    def due(self, place: int) -> float:
        return (self.tokens_before(place) + self.tokens_before(place + 1)) / 2 / self.share

    def ended_by(self, time: float) -> int:
        """How many rows lie wholly before that time."""
        epoch, tokens = divmod(max(time, 0) * self.share, self.epoch_tokens)
        if self._lengths is None:
            return int((epoch + tokens / self.epoch_tokens) * self.count)
        return int(epoch) * self.count + int(self._ends(int(epoch)).searchsorted(tokens))

    def _ends_in(self, epoch: int) -> np.ndarray:
        assert self._lengths is not None
        return self._lengths[shuffled(np.arange(self.count), self.count, self.seed, epoch)].cumsum()


class MixedSet(TrainingSet):
    """A row's number is its number within its part, times the number of parts, plus that part's."""

    tokens: MixedTokens

    @cached_property
    def parts(self) -> list[TrainingSet]:
        return [TrainingSet(part, self.context_length) for part in self.tokens.parts.values()]

    def __len__(self) -> int:
        rows_per_token = (len(part) / part.tokens.stream_length for part in self.parts)
        return max(
            1, round(self.tokens.stream_length * np.dot(list(self.tokens.shares.values()), list(rows_per_token)))
        )

    @property
    def longest(self) -> int:
        return max(part.longest for part in self.parts)

    def numbers(self, index: int, batch_size: int, seed: int) -> np.ndarray:
        firsts, stops = (self._taken(step * batch_size, seed) for step in (index, index + 1))
        spans = enumerate(zip(self.parts, firsts, stops, strict=True))
        return np.concatenate(
            [part.rows_at(first, stop, seed) * len(self.parts) + which for which, (part, first, stop) in spans]
        )

    def examples(self, numbers: np.ndarray) -> Examples:
        within, owners = np.divmod(numbers, len(self.parts))
        return Examples.joined([part.examples(within[owners == which]) for which, part in enumerate(self.parts)])

    def tokens_by_part(self, rows: int, seed: int) -> dict[str, int]:
        """In the first so many rows."""
        taken = zip(self.tokens.parts, self._timelines(seed), self._taken(rows, seed), strict=True)
        return {name: round(timeline.tokens_before(count)) for name, timeline, count in taken}

    @cached_property
    def _timelines(self) -> Callable[[int], list[_Timeline]]:
        shares = list(zip(self.parts, self.tokens.shares.values(), strict=True))
        return lru_cache(1)(lambda seed: [_Timeline(part, share, seed) for part, share in shares])

    def _taken(self, rows: int, seed: int) -> list[int]:
        """How many of the first so many rows each part has."""
        timelines = self._timelines(seed)
        # From a time that is surely early enough, and then row by row.
        time = rows / sum(each.share * each.count / each.epoch_tokens for each in timelines)
        back = float(self.context_length)
        while True:
            counts = [each.ended_by(time) for each in timelines]
            counts = [count + (each.due(count) < time) for each, count in zip(timelines, counts, strict=True)]
            if sum(counts) <= rows:
                break
            time, back = time - back, 2 * back
        dues = [each.due(count) for each, count in zip(timelines, counts, strict=True)]
        for _ in range(rows - sum(counts)):
            counts[which := dues.index(min(dues))] += 1
            dues[which] = timelines[which].due(counts[which])
        return counts


def training_set(tokens: Tokens, context_length: int) -> TrainingSet:
    return (MixedSet if isinstance(tokens, MixedTokens) else TrainingSet)(tokens, context_length)


def open_split(tokens: TokenFiles, split_name: SplitName) -> Tokens:
    return (MixedTokens if tokens.shares else open_tokens)(tokens, split_name)
