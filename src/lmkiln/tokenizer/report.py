"""A tokenizer's counts in words."""

from lmkiln.store.artifact import Counts


def summarize_tokenizer(counts: Counts) -> str:
    origin = f"from {counts['file']}" if counts["kind"] == "pretrained" else counts["kind"]
    return f"{counts['vocab_size']:,} tokens, {origin}"


def describe_tokenizer(counts: Counts) -> list[str]:
    finding = describe_check(counts) if counts["kind"] == "pretrained" else _describe_fit(counts["holdout"])
    return [f"Tokenizer: {summarize_tokenizer(counts)}. {finding}", *counts["notes"]]


def describe_check(counts: Counts) -> str:
    ties = f", but for {counts['ties']:,} split another way at the same score" if counts["ties"] else ""
    return f"The ids are those of {counts['engine']} on {counts['texts_checked']:,} texts{ties}."


def describe_conversion(result: Counts) -> list[str]:
    lines = [*describe_tokenizer(result), f"Written to {result['out']}"]
    if proposal := result["pull_request"]:
        lines += [
            f"Pull request: {proposal['url']}" if proposal["url"] else f"{proposal['repo']} already has this file.",
            f'Load it with Tokenizer.from_pretrained("{proposal["repo"]}", revision="{proposal["revision"]}")',
        ]
    return lines


def _describe_fit(fit: Counts) -> str:
    if not fit["bytes_per_token"]:
        return "There is no held-out text to measure it on."
    return f"On the holdout: {fit['bytes_per_token']:.2f} bytes per token, {fit['unknown_rate']:.2%} unknown."
