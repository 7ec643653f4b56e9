"""A few held-out texts and their loss, by which any later copy of a model shows that it is the one evaluated."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import pyarrow as pa

    from lmkiln.evaluation.scoring import Scorer

REFERENCE_FILE = "reference.json"
TEXTS = 8
MOST_TOKENS = 128
# It has several tokens under any tokenizer, so there is always something to score.
PLAIN_SENTENCE = "The kiln was hot, and the clay was ready."
GREETING = "Hello!"


@dataclass(frozen=True)
class Reference:
    """By default, that of a model that we did not evaluate."""

    texts: tuple[str, ...] = (PLAIN_SENTENCE,)
    most_tokens: int = 8
    loss: float | None = None
    format: int = 1
    greeting: str | None = None
    """What a chat model answered to GREETING. Unlike the texts, it is for the card."""

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_bytes()))


def write_reference(
    model: Path, held_out: "pa.RecordBatch", scorer: "Scorer", out: Path, greeting: str | None = None
) -> None:
    """It keeps texts and not ids, so that it vouches for the tokenizer too."""
    import numpy as np
    from tokenizers import Tokenizer

    from lmkiln.data.batching import Examples
    from lmkiln.tokenizer.definition import TOKENIZER_FILE

    tokenizer, (windows, _) = Tokenizer.from_file(str(model / TOKENIZER_FILE)), scorer.framed(held_out[:TEXTS])
    inputs = Examples.of([window for some in windows for window in some][:TEXTS]).inputs[:, :MOST_TOKENS]
    texts = (PLAIN_SENTENCE, *(tokenizer.decode(row[row >= 0].tolist(), skip_special_tokens=False) for row in inputs))
    most_tokens = inputs.shape[1] + 1
    rows = (tokenizer.encode(text, add_special_tokens=False).ids[:most_tokens] for text in texts)
    loss, tokens = scorer.summed_losses([[(np.array(ids), np.arange(len(ids)) > 0) for ids in rows if len(ids) > 1]])
    reference = Reference(texts, most_tokens, float(loss[0] / tokens[0]), greeting=greeting)
    (out / REFERENCE_FILE).write_text(json.dumps(asdict(reference)))
