"""Makes a token of each word between white space, for symbolic data."""

from collections import Counter
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer, models, pre_tokenizers

from lmkiln.tokenizer.definition import Definition
from lmkiln.tokenizer.special_tokens import add_special_tokens

UNKNOWN_TOKEN = "<unk>"
# Unicode's White_Space, at which the tokenizer will split. Arrow's own idea of it takes in four more characters.
WHITE_SPACE = r"[\t-\r\x{85}\p{Z}]+"


def train_whitespace(sample: Iterable[pa.Array], vocab_size: int) -> Definition:
    counts: Counter[str] = Counter()
    for texts in sample:
        words, times = pc.value_counts(pc.split_pattern_regex(texts, WHITE_SPACE).flatten()).flatten()
        counts.update(dict(zip(words.to_pylist(), times.to_pylist(), strict=True)))
    commonest = sorted(counts.keys() - {"", UNKNOWN_TOKEN}, key=lambda word: (-counts[word], word))
    vocab = {word: index for index, word in enumerate([UNKNOWN_TOKEN, *commonest[: vocab_size - 1]])}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token=UNKNOWN_TOKEN))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    definition = Definition.of(tokenizer)
    definition.config["unk_token"] = UNKNOWN_TOKEN
    add_special_tokens(definition, [UNKNOWN_TOKEN])
    return definition
