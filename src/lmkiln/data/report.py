"""The data report. It is made from the stages' counts alone, so it is free on a cached run."""

import re
from collections.abc import Iterable, Iterator, Sequence

from lmkiln.data.counts import LAST_LENGTH_BUCKET, describe_drops, describe_edits
from lmkiln.data.documents import Documents
from lmkiln.data.readers.interface import describe_reading
from lmkiln.data.tokens import TokenFiles
from lmkiln.sources.source import Source
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.tokenizer.stages import describe_tokenizer

BAR_WIDTH = 30
CHAT_PARTS = {
    "tools": "lists of tools",
    "calls": "turns with calls",
    "tool": "results",
    "reasoning": "fields of reasoning",
    "given assistant": "answers that are only context",
}
TEMPLATE_NOTES = {
    "tools": "the tools go into the system message, since the chat template has no place for them",
    "calls": "calls and results are written as <tool_call> and <tool_response>, since the template has no such form",
    "system": "the system message goes before the first question, since the template has no place for it",
    "system after results": "the template would lose the system message after a tool's result, so it is put back",
    "rewriting": "the template rewrites earlier turns, so one chat gives several examples",
    "thinking True": "answers with reasoning are learned under enable_thinking=True",
    "thinking False": "answers without reasoning are learned under enable_thinking=False",
}


def report_lines(source: Source, documents: Documents, tokenizer: Artifact, tokens: TokenFiles) -> list[str]:
    """For a terminal."""
    counts = tokens.counts
    lengths = ", ".join(f"{span}: {count:,}" for span, count in _length_buckets(counts) if count)
    conditions = (
        f"Condition {name} ({_describe_cuts(counts['thresholds'][name])}): "
        + ", ".join(f"{level} {sum(sides.values()):,}" for level, sides in levels.items())
        for name, levels in counts["levels"].items()
    )
    return [
        *_findings(source, documents, tokenizer, counts),
        *describe_drops(counts),
        *describe_edits(documents.counts),
        f"Documents by length in tokens: {lengths}",
        *conditions,
        *_cautions(documents, counts),
    ]


def data_report(source: Source, documents: Documents, tokenizer: Artifact, tokens: TokenFiles) -> str:
    """As Markdown."""
    counts = tokens.counts
    lines = [*_findings(source, documents, tokenizer, counts), *_cautions(documents, counts)]
    sections = [
        "# Data report",
        "\n".join(f"- {_as_text(line)}" for line in lines),
        _table("Dropped", ["Reason", "Documents", "Examples"], _tally_rows(counts["dropped"])),
        _table(
            "Changed by the filters", ["What", "Count", "Examples"], _tally_rows(documents.counts.get("edited", {}))
        ),
        _table("Lengths", ["Tokens", "Documents", ""], _length_rows(counts)),
        _table("Conditions", ["Condition", "Level", "Scores", "Training", "Holdout"], _condition_rows(counts)),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def describe_documents(documents: Documents) -> list[str]:
    """As much as is known before tokenizing."""
    counts = documents.counts
    return [*describe_reading(counts["reading"]), _in_and_out(counts), *describe_drops(counts), *describe_edits(counts)]


def _in_and_out(counts: Counts) -> str:
    dropped = counts["documents_in"] - counts["documents"]
    return f"Documents: {counts['documents_in']:,} in, {counts['documents']:,} out, {dropped:,} dropped."


def _findings(source: Source, documents: Documents, tokenizer: Artifact, counts: Counts) -> list[str]:
    total = counts["train_tokens"] + counts["holdout_tokens"]
    return [
        *source.notes,
        *describe_reading(documents.counts["reading"]),
        *describe_tokenizer(tokenizer.counts),
        f"Tokens: {counts['train_tokens']:,} to train on, {counts['holdout_tokens']:,} held out "
        f"({counts['holdout_tokens'] / total:.1%}), {counts['text_bytes'] / max(counts['text_tokens'], 1):.2f} "
        "bytes per token of text.",
        *(_describe_chats(documents.counts, counts, total) if counts["is_chat"] else []),
        _in_and_out(counts),
    ]


def _describe_chats(read: Counts, counts: Counts, total: int) -> Iterator[str]:
    yield f"Chats: loss falls on the answers ({counts['text_tokens'] / total:.1%} of the tokens) and their end tokens."
    if counts["feedback"] == "pairs":
        yield "Each row is a pair, and gives two examples. Only what follows their common prompt counts."
    elif counts["feedback"] == "marks":
        yield f"Of the chats, {read['undesirable']:,} are labelled false. A label is about its chat's last answer."
    if found := [f"{what} {read['entries'][role]:,}" for role, what in CHAT_PARTS.items() if role in read["entries"]]:
        yield f"Found: {', '.join(found)}."
    for use, note in TEMPLATE_NOTES.items():
        if count := counts["template_uses"].get(use):
            yield f"In {count:,} of the chats, {note}."


def _cautions(documents: Documents, counts: Counts) -> Iterator[str]:
    if not counts["holdout_tokens"]:
        yield "No text fell into the holdout. Training needs one, and takes a larger share unless the recipe sets it."
    if spelling := counts["spell_end_token"]:
        hint = f" If it lies between the documents of a text file, set 'data.separator={counts['end_token']}'."
        yield f"The end token is spelled in {spelling:,} of the documents, and stays text there." + (
            "" if counts["is_chat"] else hint
        )
    if shared := documents.counts.get("holdout_also_in_train"):
        yield f"The training split also holds {shared:,} of the held-out documents. data.dedup=exact drops those."
    for name, levels in counts["levels"].items():
        for level in (level for level, sides in levels.items() if not sides["train"]):
            yield f"No training example has {name}={level}, so the model cannot learn it. Remove that level."
        if unseen := counts["unseen"][name]:
            yield f"In {unseen:,} of the held-out examples, {name} has a value that no training example has."
    yield from counts["notes"]


def _length_buckets(counts: Counts) -> Iterator[tuple[str, int]]:
    lengths = {int(bucket): count for bucket, count in counts["lengths"].items()}
    for bucket in range(min(lengths), max(lengths) + 1):
        end = " or more" if bucket == LAST_LENGTH_BUCKET else f"-{2 ** (bucket + 1) - 1:,}" if bucket else ""
        yield f"{2**bucket:,}{end}", lengths.get(bucket, 0)


def _length_rows(counts: Counts) -> Iterator[list[str]]:
    most = max(counts["lengths"].values())
    for span, count in _length_buckets(counts):
        yield [span, f"{count:,}", "\N{FULL BLOCK}" * -(-BAR_WIDTH * count // most)]


def _tally_rows(tallies: Counts) -> Iterator[list[str]]:
    for what, tally in tallies.items():
        yield [what, f"{tally['count']:,}", "; ".join(tally["examples"])]


def _condition_rows(counts: Counts) -> Iterator[list[str]]:
    for name, levels in counts["levels"].items():
        cuts = counts["thresholds"][name]
        spans = [*(f"up to {cut:.6g}" for cut in cuts), f"over {cuts[-1]:.6g}"] if cuts else [""] * len(levels)
        for (level, sides), span in zip(levels.items(), spans, strict=True):
            yield [name, level, span, f"{sides['train']:,}", f"{sides['holdout']:,}"]


def _describe_cuts(cuts: Sequence[float]) -> str:
    return f"cut at {', '.join(f'{cut:.4g}' for cut in cuts)}" if cuts else "categories"


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = [[_as_text(cell) for cell in row] for row in rows]
    lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))
    return f"## {title}\n\n" + "\n".join(lines) if body else ""


def _as_text(text: str) -> str:
    """Documents and file names must not turn into markup, links or table borders."""
    return re.sub(r"[\\`*_\[\]<>|&~$]|:(?=//)|(?<=www)\.", r"\\\g<0>", " ".join(text.split()))
