"""The preparation benchmark's contenders. Each runs in a process of its own and prints its figures as JSON.

Usage: preparation_contenders.py NAME CORPUS TOKENIZER_FOLDER SCRATCH
"""

import hashlib
import json
import os
import random
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from harness import seconds_of

ROW_TOKENS = 2049
WARM_UP = ["Loading the tokenizer is not timed, for anyone. It’s done here."]


def prepared_documents(corpus: Path):
    from lmkiln.cli.data import data_from
    from lmkiln.data.preprocessing import prepare_documents
    from lmkiln.recipe.data import Origin
    from lmkiln.sources.resolving import resolve_source

    data = data_from(str(corpus), [], [])
    return prepare_documents(resolve_source(data.part(Origin)), None, data, None)


def lmkiln_stage(corpus: Path, tokenizer: Path, scratch: Path) -> dict:
    import pyarrow as pa

    from lmkiln.data.tokenizing import tokenize
    from lmkiln.data.tokens import open_tokens
    from lmkiln.store.artifact import Artifact
    from lmkiln.tokenizer.encoder import load_encoder

    documents, artifact = prepared_documents(corpus), Artifact("tokenizer", "", tokenizer.name, tokenizer, {})
    load_encoder(tokenizer).encode(pa.array(WARM_UP))
    seconds = seconds_of(lambda: tokenize(documents, artifact, None))
    train = open_tokens(tokenize(documents, artifact, None), "train")
    ids = (train.stream(start, start + 10**7) for start in range(0, train.stream_length, 10**7))
    return {"seconds": seconds, "digest": _digest(some[some != train.end_id] for some in ids)}


def tiktoken_stage(corpus: Path, tokenizer: Path, scratch: Path) -> dict:
    """It is handed the very texts that lmkiln encodes, so the ids must be the same."""
    from concurrent.futures import ThreadPoolExecutor

    from lmkiln.data.arrays import as_numpy, join_runs
    from lmkiln.data.documents import read_documents, run_starts

    documents, encoding = prepared_documents(corpus), _tiktoken_encoding(tokenizer)

    def encode_batch(batch) -> list[np.ndarray]:
        starts = run_starts(batch)
        texts = join_runs(batch["text"], starts).to_pylist()
        ids = [encoding.encode_to_numpy(text, disallowed_special=()) for text in texts]
        held = as_numpy(batch["holdout"])[starts]
        sides = (
            [some for some, is_held in zip(ids, held, strict=True) if is_held == split_name]
            for split_name in (False, True)
        )
        return [np.concatenate([np.empty(0, np.uint32), *split_name]).astype(np.uint16) for split_name in sides]

    def encode_all() -> None:
        with (
            ThreadPoolExecutor(os.cpu_count()) as pool,
            (scratch / "train").open("wb") as train,
            (scratch / "holdout").open("wb") as holdout,
        ):
            for train_ids, holdout_ids in pool.map(encode_batch, read_documents(documents)):
                train_ids.tofile(train)
                holdout_ids.tofile(holdout)

    return {"seconds": seconds_of(encode_all), "digest": _digest([np.fromfile(scratch / "train", np.uint16)])}


def datasets_pipeline(corpus: Path, tokenizer: Path, scratch: Path) -> dict:
    """load_dataset, map and save_to_disk, at the fastest of the settings that we tried. The seconds are map's."""
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    import datasets
    from tokenizers import Tokenizer

    datasets.disable_progress_bars()
    engine, files, mapped = Tokenizer.from_file(str(tokenizer / "tokenizer.json")), _files(corpus), []
    kind = {"path": "json"} if files[0].suffix == ".jsonl" else {"path": "text", "sample_by": "paragraph"}
    loaded = datasets.load_dataset(**kind, data_files=list(map(str, files)), split="train", cache_dir=str(scratch))

    def encode(batch: dict) -> dict:
        return {"input_ids": [each.ids for each in engine.encode_batch_fast(batch["text"], add_special_tokens=False)]}

    features = datasets.Features(input_ids=datasets.List(datasets.Value("uint16")))
    settings = {"batched": True, "num_proc": os.cpu_count(), "remove_columns": ["text"], "new_fingerprint": "tokens"}
    seconds = seconds_of(lambda: mapped.append(loaded.map(encode, features=features, **settings)))
    mapped[0].save_to_disk(scratch / "saved")
    return {"seconds": seconds}


def plain_records(corpus: Path, tokenizer: Path, scratch: Path) -> dict:
    """The record export as a plain script on tokenizers, on all cores. It is lent lmkiln's record writer."""
    from tokenizers import Tokenizer

    from lmkiln.exports.tfrecords import write_records

    engine, rng, files = Tokenizer.from_file(str(tokenizer / "tokenizer.json")), random.Random(10), _files(corpus)
    rng.shuffle(files)
    size, end = engine.get_vocab_size(), np.array([engine.token_to_id("<|endoftext|>")], np.uint16)
    documents = [np.concatenate([ids, end]) for file in files for ids in _encoded_documents(file, engine)]
    rng.shuffle(documents)
    stream = np.concatenate(documents)
    rows = list(stream[: len(stream) // ROW_TOKENS * ROW_TOKENS].reshape(-1, ROW_TOKENS))
    rng.shuffle(rows)
    with (scratch / "records").open("wb") as file:
        for first in range(0, len(rows), 256):
            write_records(file, np.stack(rows[first : first + 256]), size)
    return {"path": str(scratch / "records")}


def _encoded_documents(file: Path, engine) -> Iterator[np.ndarray]:
    def encoded(texts: list[str]) -> Iterator[np.ndarray]:
        for first in range(0, len(texts), 1000):
            batch = engine.encode_batch_fast(texts[first : first + 1000], add_special_tokens=False)
            yield from (np.array(each.ids, np.uint16) for each in batch)

    with file.open(encoding="utf-8-sig") as lines:
        if file.suffix == ".jsonl":
            yield from encoded([text for line in lines if (text := json.loads(line)["text"]).strip()])
        else:
            # In pieces of a kilobyte, cut where GPT-2 splits anyway: faster than whole, and the same ids.
            yield np.concatenate(list(encoded(re.findall(r"(?s).{1000}.*?[a-z](?= )|.+", lines.read()))))


def _files(corpus: Path) -> list[Path]:
    return sorted((path for path in corpus.rglob("*") if path.is_file()), key=str)


def _tiktoken_encoding(tokenizer: Path):
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    from lmkiln.tokenizer.byte_level import BYTE_CHARACTERS

    spec = json.loads((tokenizer / "tokenizer.json").read_bytes())
    byte_of, added = {mark: byte for byte, mark in enumerate(BYTE_CHARACTERS)}, {t["id"] for t in spec["added_tokens"]}
    vocabulary = ((token, rank) for token, rank in spec["model"]["vocab"].items() if rank not in added)
    ranks = {bytes(map(byte_of.get, token)): rank for token, rank in vocabulary}
    return tiktoken.Encoding("local", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


def _digest(pieces: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


CONTENDERS = {work.__name__: work for work in (lmkiln_stage, tiktoken_stage, datasets_pipeline, plain_records)}

if __name__ == "__main__":
    print(json.dumps(CONTENDERS[sys.argv[1]](*map(Path, sys.argv[2:]))))
