"""Chats made from the real inputs: some that share a long system prompt, some that share nothing, and very many."""

import csv
import gzip
import json
import re
from itertools import cycle
from pathlib import Path

SYSTEM_PROMPT_WORDS = 150


def with_system_prompt(data: Path, path: Path) -> Path:
    """The user begins a COCO caption, and the assistant gives all of it. The system prompt lists examples."""
    with (data / "coco/coco_30k.csv").open(newline="", encoding="utf-8") as file:
        captions = [" ".join(row["prompt"].split()) for row in csv.DictReader(file)]
    examples = " ".join(" ".join(captions[:40]).split()[:SYSTEM_PROMPT_WORDS])
    system = (
        f"The user gives the first words of a photo's caption. Answer with one whole caption, like these: {examples}"
    )
    turns = (
        {"system": system, "user": " ".join(caption.split()[:3]), "assistant": caption} for caption in captions[40:5040]
    )
    return _write(turns, path)


def sharing_nothing(data: Path, path: Path) -> Path:
    """The user gives a sentence of the news in German, and the assistant gives it in English."""
    german, english = _news(data)
    return _write(({"user": asked, "assistant": answer} for asked, answer in zip(german, english, strict=True)), path)


def of_mixed_lengths(data: Path, path: Path, longest: int) -> Path:
    """The same, with from one to `longest` sentences a chat. Each begins with another sentence."""
    german, english = _news(data)
    spans = (slice(start, start + 1 + start % longest) for start in range(len(german)))
    return _write(({"user": " ".join(german[span]), "assistant": " ".join(english[span])} for span in spans), path)


def _news(data: Path) -> list[list[str]]:
    return [
        (data / f"multilingual/ntrex/newstest2019-{name}.txt").read_text("utf-8").splitlines()
        for name in ("ref.deu", "src.eng")
    ]


def many(data: Path, path: Path, count: int) -> Path:
    """hh-rlhf's chosen chats, of five messages on average, again and again. A number makes each differ."""
    lines = gzip.decompress((data / "chats/harmless-base-test.jsonl.gz").read_bytes()).splitlines()
    splits = (re.split(r"\n\n(Human|Assistant): ", json.loads(line)["chosen"]) for line in lines)
    regular = [parts[2::2] for parts in splits if parts[1::2] == ["Human", "Assistant"] * (len(parts) // 4)]
    with path.open("w") as file:
        for number, (first, *rest) in zip(range(count), cycle(texts for texts in regular if all(texts))):
            turns = zip(cycle(["user", "assistant"]), [f"{number}. {first}", *rest])
            print(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}), file=file)
    return path


def _write(chats, path: Path) -> Path:
    rows = ({"messages": [{"role": role, "content": text} for role, text in chat.items()]} for chat in chats)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
