"""A model in a folder, to be scored as it was trained: in its own template, tokens and context."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from lmkiln.corpus.framing import FRAMING_FILE, Framing, load_framing
from lmkiln.evaluation.scores import Scores
from lmkiln.tokenizer.encoder import load_encoder

# For a model that does not say what it was trained with. Fine-tuning has the same default.
USUAL_CONTEXT = 1024


@dataclass(frozen=True)
class Contender:
    folder: Path
    tokenizer: Path
    framing: Framing
    context_length: int | None

    @classmethod
    def exported(cls, folder: Path) -> Self:
        """One of ours."""
        framing = load_framing(folder)
        return cls(folder, folder, framing, json.loads((folder / FRAMING_FILE).read_bytes()).get("context_length"))

    def score(self, rows: pa.RecordBatch, sizes: np.ndarray, device: str) -> Scores:
        from lmkiln.evaluation.scoring import Scorer
        from lmkiln.models.building import context_limit, load_model
        from lmkiln.models.devices import choose_device

        model = load_model(self.folder).to(choose_device(device))
        wanted = self.context_length or USUAL_CONTEXT
        context_length = min(wanted, context_limit(model.config) or wanted)
        return Scorer(model, load_encoder(self.tokenizer), self.framing, context_length, rows).scores(sizes)
