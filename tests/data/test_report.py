from collections import Counter

from markdown_it import MarkdownIt


def test_the_report_accounts_for_documents_lengths_and_levels(prepare, captions, conditioned):
    prepared = prepare([*captions, captions[0], captions[0] | {"text": ""}], conditioned | {"data.dedup": "exact"})
    views, report = prepared.views(with_tokens=True), prepared.report()
    levels = Counter(view["text"].split()[1].rstrip(",") for view in views)
    text_bytes = sum(len(f" {row['text']}".encode()) for row in captions)
    assert "Documents: 502 in, 500 out, 2 dropped." in report
    assert "Dropped 1 (empty), such as rows.jsonl, line 502" in report
    assert f"Dropped 1 (exact duplicate), such as '{captions[0]['text'][:20]}" in report
    assert f"16-31: {sum(16 <= len(view['ids']) < 32 for view in views)}" in report
    assert f"low {levels['low']}, medium {levels['medium']}, high {levels['high']}" in report
    assert f"{text_bytes / sum(sum(view['loss_mask']) - 1 for view in views):.2f} bytes per token" in report


def test_a_spelled_end_token_is_counted_with_the_setting_that_splits_on_it(prepare, sentences):
    text = "<|endoftext|>".join(sentences(300))
    assert "spelled in 1 of the documents" in prepare(text).report()
    assert "'data.separator=<|endoftext|>'" in prepare(text).report()
    split = prepare(text, {"data.separator": "<|endoftext|>"})
    assert split.tokens.counts["documents"] == 300
    assert "spelled" not in split.report()


def test_an_empty_level_and_a_doubtful_template_are_reported(prepare, captions, conditioned):
    tied = [row | {"sim": 1} for row in captions]
    report = prepare(tied, conditioned | {"prompt.template": "<|user|>{sim} {text} END"}).report()
    assert "No training example has sim=high" in report
    assert "<|user|> is no special token" in report
    assert "What follows {text}" in report


def test_documents_stay_text_in_markdown(prepare, sentences):
    markup = "![x](y) <b>|`a`\n# *b* &amp;"
    report = prepare([markup, *sentences(50, words=30)], {"data.min_chars": 50}).report(markdown=True)
    cells = [token for token in MarkdownIt().enable("table").parse(report) if token.type == "inline"]
    assert {child.type for cell in cells for child in cell.children} == {"text"}
    assert any(repr(markup) in child.content for cell in cells for child in cell.children)
