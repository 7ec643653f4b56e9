"""A tokenizer's counts in words."""

from lmkiln.store.artifact import Counts


def summarize_tokenizer(counts: Counts) -> str:
    origin = f"from {counts['file']}" if counts["kind"] == "pretrained" else counts["kind"]
    return f"{counts['vocab_size']:,} tokens, {origin}"


def describe_tokenizer(counts: Counts) -> list[str]:
    if counts["kind"] == "pretrained":
        ties = f", but for {counts['ties']:,} split another way at the same score" if counts["ties"] else ""
        finding = f"The ids are those of {counts['engine']} on {counts['texts_checked']:,} texts{ties}."
    else:
        fit = counts["holdout"]
        finding = f"On the holdout: {fit['bytes_per_token']:.2f} bytes per token, {fit['unknown_rate']:.2%} unknown."
    return [f"Tokenizer: {summarize_tokenizer(counts)}.", finding, *counts["notes"]]
