"""From a recipe to its documents, as the model will see them."""

import logging
from collections.abc import Iterator
from itertools import chain, islice

from lmkiln.data.documents import holds_chats
from lmkiln.data.inspection import KeptDocuments, View, view_documents
from lmkiln.data.report import describe_documents
from lmkiln.data.splitting import AllHeldOut
from lmkiln.pipeline.graph import corpora_of
from lmkiln.recipe.schema import Recipe
from lmkiln.tokenizer.encoder import Encoder, load_encoder

log = logging.getLogger(__name__)


def inspect_documents(spec: Recipe, with_tokens: bool, limit: int) -> tuple[Iterator[View], Encoder | None]:
    """The limit is for each part of a mix, and 0 means all. The encoder is there if the tokens are."""
    try:
        return _inspect(spec, with_tokens, limit)
    except AllHeldOut:
        if spec.data.holdout.source or spec.data.mix:
            raise
    log.warning("By chance all of this text is held out. To train on it, add data or change data.holdout.seed.")
    data = spec.data.model_copy(update={"holdout": spec.data.holdout.model_copy(update={"fraction": 0.0})})
    views, encoder = _inspect(spec.model_copy(update={"data": data}), with_tokens, limit)
    return (view | {"split": "holdout"} for view in views), encoder


def _inspect(spec: Recipe, with_tokens: bool, limit: int) -> tuple[Iterator[View], Encoder | None]:
    inputs, parts, tokenizer = corpora_of(spec, with_tokens)
    # A chat's template is the tokenizer's.
    if any(map(holds_chats, parts.values())) and not tokenizer:
        *_, tokenizer = corpora_of(spec)
    encoder, shown = load_encoder(tokenizer.path) if tokenizer else None, []
    for name, part in spec.parts.items():
        for line in [*inputs.parts[name].data.notes, *describe_documents(parts[name])]:
            log.info("%s%s", name and f"{name}: ", line)
        views = view_documents(
            KeptDocuments(parts[name], spec.prompt, encoder, part.data.min_unique_tokens), with_tokens
        )
        shown.append(islice(map({"part": name}.__or__, views) if name else views, limit or None))
    return chain(*shown), encoder if with_tokens else None
