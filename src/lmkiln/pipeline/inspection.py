"""From a recipe to its documents, as the model will see them."""

import logging
from collections.abc import Iterator
from itertools import islice

from lmkiln.data.documents import holds_chats
from lmkiln.data.inspection import View, view_documents
from lmkiln.data.report import describe_documents
from lmkiln.data.splitting import AllHeldOut
from lmkiln.pipeline.graph import corpus_of
from lmkiln.recipe.schema import Recipe
from lmkiln.tokenizer.encoder import Encoder, load_encoder

log = logging.getLogger(__name__)


def inspect_documents(spec: Recipe, with_tokens: bool, limit: int) -> tuple[Iterator[View], Encoder | None]:
    """A limit of 0 means all. The encoder is there if the tokens are."""
    try:
        return _inspect(spec, with_tokens, limit)
    except AllHeldOut:
        if spec.data.holdout.source:
            raise
    log.warning("By chance all of this text is held out. To train on it, add data or change data.holdout.seed.")
    data = spec.data.model_copy(update={"holdout": spec.data.holdout.model_copy(update={"fraction": 0.0})})
    views, encoder = _inspect(spec.model_copy(update={"data": data}), with_tokens, limit)
    return (view | {"split": "holdout"} for view in views), encoder


def _inspect(spec: Recipe, with_tokens: bool, limit: int) -> tuple[Iterator[View], Encoder | None]:
    inputs, documents, tokenizer = corpus_of(spec, with_tokens)
    # A chat's template is the tokenizer's.
    if holds_chats(documents) and not tokenizer:
        *_, tokenizer = corpus_of(spec)
    for line in [*inputs.data.notes, *describe_documents(documents)]:
        log.info("%s", line)
    encoder = load_encoder(tokenizer.path) if tokenizer else None
    views = view_documents(documents, spec.prompt, encoder, with_tokens, spec.data.min_unique_tokens)
    return islice(views, limit or None), encoder if with_tokens else None
