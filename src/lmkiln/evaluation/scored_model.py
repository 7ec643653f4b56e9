"""A model in a folder, to be scored as it was trained: in its own template, tokens and context."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from lmkiln.data.chats import feedback_of
from lmkiln.data.holdout import plain_rows
from lmkiln.data.rereading import Corpus
from lmkiln.data.templates import PROMPT_FORMAT_FILE, PromptFormat, load_prompt_format
from lmkiln.evaluation.comparison import SCORE, NotComparable, bits_of
from lmkiln.evaluation.preferences import Preferences
from lmkiln.models.files import fetch_model
from lmkiln.runtime.errors import KilnError, first_line
from lmkiln.runtime.formatting import shortened
from lmkiln.sources.repos import Repo
from lmkiln.store.artifact import Artifact
from lmkiln.store.disk_space import DiskFull
from lmkiln.tokenizer.encoder import load_encoder

if TYPE_CHECKING:
    from lmkiln.evaluation.scoring import Scorer

# For a model that does not say what it was trained with.
USUAL_CONTEXT = 1024


@dataclass(frozen=True)
class ScoredModel:
    folder: Path
    tokenizer: Path
    prompt_format: PromptFormat
    context_length: int | None
    known: dict[str, np.void] = field(default_factory=dict, repr=False)
    """The samples of one gate overlap, and no row is scored twice."""

    @classmethod
    def exported(cls, folder: Path) -> Self:
        """One of ours."""
        prompt_format = load_prompt_format(folder)
        return cls(
            folder, folder, prompt_format, json.loads((folder / PROMPT_FORMAT_FILE).read_bytes()).get("context_length")
        )

    @classmethod
    def base(cls, repo: Repo, tokenizer: Artifact, tokens: Artifact, context_length: int | None) -> Self:
        """As training finds it: with the recipe's tokenizer and template."""
        return cls(fetch_model(repo), tokenizer.path, load_prompt_format(tokens.path), context_length)

    def remember(self, rows: pa.RecordBatch, scores: np.ndarray) -> None:
        self.known.update(zip(_keys(rows), scores, strict=True))

    def score(self, samples: Sequence[pa.RecordBatch], device: str) -> list[np.ndarray]:
        """For each sample, the score of each row. The model is in memory only meanwhile."""
        scorer = None
        for rows in samples:
            if any(is_new := [key not in self.known for key in _keys(rows)]):
                scorer = scorer or self.scorer(device)
                self.remember(rows.filter(is_new), scorer.scores(rows.filter(is_new)))
        return [np.array([self.known[key] for key in _keys(rows)], SCORE) for rows in samples]

    def bits(self, samples: Sequence[pa.RecordBatch | None], corpus: Corpus, device: str) -> list[np.ndarray]:
        """Of each row. NaN where the corpus cannot fill this model's template."""
        try:
            framed = [corpus.for_template(rows or plain_rows([]), self.prompt_format) for rows in samples]
            scores = self.score([rows for _, rows in framed], device)
        except DiskFull:
            raise
        except KilnError as error:
            cause = shortened(first_line(error), 500).rstrip(".")
            raise NotComparable(f"the two cannot be scored on the same data ({cause})") from error
        bits = [np.full(len(found), np.nan) for found, _ in framed]
        for some, (found, _), score in zip(bits, framed, scores, strict=True):
            some[found] = bits_of(score)
        return bits

    def preferences(self, rows: pa.RecordBatch | None, base: "ScoredModel", device: str) -> Preferences | None:
        if not rows or feedback_of(rows) == "none":
            return None
        return Preferences.of(rows, self.score([rows], device)[0], base.score([rows], device)[0])

    @contextmanager
    def in_one_folder(self) -> Iterator[Path]:
        """With its tokenizer, for other programs."""
        if self.folder == self.tokenizer:
            yield self.folder
            return
        with TemporaryDirectory() as scratch:
            for name, path in {
                each.name: each for part in (self.folder, self.tokenizer) for each in part.iterdir()
            }.items():
                Path(scratch, name).symlink_to(path)
            yield Path(scratch)

    def scorer(self, device: str) -> "Scorer":
        from lmkiln.evaluation.scoring import Scorer
        from lmkiln.models.building import context_limit, fit_vocabulary, load_model
        from lmkiln.models.devices import choose_device

        model, encoder = load_model(self.folder, device=choose_device(device)), load_encoder(self.tokenizer)
        # A base lacks the tokens that a recipe adds.
        fit_vocabulary(model, encoder.vocab_size)
        wanted = self.context_length or USUAL_CONTEXT
        context_length = min(wanted, context_limit(model.config) or wanted)
        return Scorer(model, encoder, self.prompt_format, context_length)


def _keys(rows: pa.RecordBatch) -> list[str]:
    return [repr(row) for row in rows.to_pylist()]
