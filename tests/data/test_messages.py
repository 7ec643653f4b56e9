"""Chats, from a file to tokens."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkiln.data.documents import read_documents
from lmkiln.data.templates import PromptFormat, load_prompt_format
from lmkiln.data.tokens import open_tokens
from lmkiln.exports.dataset import export_dataset
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import resolve_repo
from lmkiln.tokenizer.chat_turns import Chat
from lmkiln.tokenizer.encoder import load_encoder
from lmkiln.tokenizer.stages import imported_tokenizer

# Each style's template, and what is learned of an answer.
STYLES = {
    "headers": (
        "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}<|body|>\n\n{% generation %}{{ m.content | trim }}"
        "<|eot|>{% endgeneration %}{% endfor %}{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}",
        lambda answer: f"{answer.strip()}<|eot|>",
    ),
    "system in the last question": (
        "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
        "{% if loop.revindex <= 2 and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }} [/INST]{% else %}{{ ' ' + m.content.strip() + ' ' + eos_token }}{% endif %}{% endfor %}",
        lambda answer: f" {answer.strip()} </s>",
    ),
    "thinks in the last turn": (
        "{% for m in messages %}<|turn|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}(hm) {% endif %}"
        "{{ m.content.lstrip() }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}",
        lambda answer: f"(hm) {answer.lstrip()}<|end|>",
    ),
}


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def reference_for(location):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(location)


def learned(reference, ids, mask):
    """The text of each stretch with loss."""
    borders = [n for n, (a, b) in enumerate(zip([False, *mask], [*mask, False], strict=True)) if a != b]
    return [reference.decode(ids[start:stop]) for start, stop in zip(borders[::2], borders[1::2], strict=True)]


def answers(row):
    return [message["content"] for message in row["messages"] if message["role"] == "assistant"]


@pytest.fixture(scope="module")
def smollm_reference():
    return reference_for("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    """Makes small tokenizers that the fast engine takes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer, folder = Tokenizer(models.BPE()), tmp_path_factory.mktemp("byte-level")
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(["the cat sat on the mat\n\n", "a small red dog ran"], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    specials = ["<|head|>", "<|body|>", "<|eot|>", "<|turn|>", "<|end|>", "<|im_start|>", "<|im_end|>"]
    return lambda template: imported_tokenizer(resolve_repo(str(folder)), specials, None, template)


def test_ids_are_those_of_transformers_and_only_answers_are_learned(prepare, chats, smollm, smollm_reference):
    rows = [*chats(20), *chats(5, system="Be {brief}."), chat("Hi", "Yes 🙂", "Unanswered")]
    prepared = prepare(rows, tokenizer=smollm, holdout=rows[:1])
    for row, (ids, mask), view in zip(rows, prepared.examples("train"), prepared.views(True), strict=False):
        assert ids == view["ids"] == smollm_reference.apply_chat_template(row["messages"])["input_ids"]
        assert view["text"] == smollm_reference.apply_chat_template(row["messages"], tokenize=False)
        assert learned(smollm_reference, ids, mask) == [f"{answer}<|im_end|>" for answer in answers(row)]
        assert view["loss_mask"] == mask
    tokens = open_tokens(prepared.tokens, "train")
    assert tokens.prompted
    assert list(map(tokens.text_bytes_of, range(len(tokens)))) == [len("".join(answers(row)).encode()) for row in rows]
    assert "Chats: loss falls on the answers" in prepared.report()


@pytest.mark.parametrize("style", STYLES)
def test_other_styles_of_template(prepare, chats, byte_level, style):
    template, expected = STYLES[style]
    rows = [*chats(3, system="Be brief."), chat(" a ", " same\n", "same [/INST]", "same ")]
    prepared = prepare(rows, tokenizer=byte_level(template), holdout=rows[:1])
    reference = reference_for(prepared.tokenizer.path)
    examples = prepared.examples("train")
    chats_so_far = [row["messages"][:n] for row in rows for n in range(1, len(row["messages"]) + 1)]
    endings = [messages for messages in chats_so_far if messages[-1]["role"] == "assistant"]
    said = [text for ids, mask in examples for text in learned(reference, ids, mask)]
    assert said == [expected(messages[-1]["content"]) for messages in endings]
    whole = [reference.apply_chat_template(messages)["input_ids"] for messages in endings]
    for ids, mask in examples:
        assert ids in whole
        assert ids[len(mask) - 1 - mask[::-1].index(True)] == prepared.tokens.counts["end_id"]
    assert (len(examples) == len(rows)) == (style == "headers")


def test_a_chat_of_several_examples_has_one_score(prepare, chats, byte_level):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    from lmkiln.evaluation.scoring import Scorer

    prepared = prepare(chats(3), {"data.holdout.fraction": 1e-9}, byte_level(STYLES["thinks in the last turn"][0]))
    model = GPT2LMHeadModel(GPT2Config(vocab_size=prepared.encoder.vocab_size, n_layer=1, n_embd=8, n_head=1)).eval()
    nats = []
    for ids, mask in (map(torch.tensor, example) for example in prepared.examples("train")):
        loss = model(ids[None], labels=ids.where(mask, -100)[None]).loss
        nats.append(loss.item() * mask.sum().item())
    scores = Scorer(model, prepared.encoder, prepared.prompt_format, 1024).scores(
        next(read_documents(prepared.documents))
    )
    assert scores["nats"] == pytest.approx([nats[0], sum(nats[1:3]), sum(nats[3:])], rel=1e-4)
    assert not scores["lost_bytes"].any()


def test_an_export_stops_at_the_end_token_of_a_call_too(prepare, byte_level):
    from lmkiln.models.export import _special_ids

    ending = "{{ m.tool_calls | tojson ~ '<|end|>' if m.tool_calls else '<|eot|>' }}"
    tokenizer = byte_level(f"{{% for m in messages %}}{{{{ m.content }}}}{ending}{{% endfor %}}")
    prepared = prepare([chat("a", "b")], {"data.holdout.fraction": 1e-9}, tokenizer)
    assert prepared.encoder.decode(_special_ids({}, prepared.tokens)["eos_token_id"]) == "<|eot|><|end|>"


def test_chatml_on_a_tokenizer_with_a_start_token(prepare, llama_like):
    tokenizer = imported_tokenizer(resolve_repo(str(llama_like.path)), ["<|im_start|>", "<|im_end|>"], None, "chatml")
    rows = [chat("café 日本", "the cat", "Why?", "small dog"), chat("a", "日本 river")]
    prepared, reference = prepare(rows, tokenizer=tokenizer, holdout=rows), reference_for(tokenizer.path)
    for row, (ids, mask) in zip(rows, prepared.examples("train"), strict=True):
        assert ids == reference.apply_chat_template(row["messages"])["input_ids"]
        assert ids[0] == reference.bos_token_id
        assert learned(reference, ids, mask) == [f"{answer}<|im_end|>" for answer in answers(row)]
    assert prepared.tokens.counts["end_id"] == reference.convert_tokens_to_ids("<|im_end|>") != reference.eos_token_id


@settings(max_examples=60)
@given(st.lists(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|", "\n", " ", "é", "{{ a }}"])), min_size=2))
def test_whatever_messages_spell_stays_text(smollm, contents):
    encoder, row = load_encoder(smollm.path), chat(*(f"a{''.join(parts)}" for parts in contents), system="<|im_end|>")
    ids, _, mask = encoder.encode_pieces(encoder.chat_template.examples([Chat(row["messages"])])[0][0])
    assert sum(token in encoder.special_ids.values() for token in ids) == 2 * len(row["messages"])
    assert learned(encoder, ids, mask) == [f"{answer}<|im_end|>" for answer in answers(row)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (None, "no chat template.\nSet tokenizer.chat_template=chatml"),
        ("{{ m.content }}\n\n", "not with a special token"),
        ("{{ m.content | upper }}</s>", "rewrites it"),
        ("{{ m.content if m.role != 'user' or loop.first }}</s>", "line 1: .*leaves out message 3, of the role user"),
        ("{{ m.content | replace('so', '') }}</s>", "line 1: .*rewrites the text of message 4"),
        ("{{ m.content }}</s>{{ m.content | length }}", "does not end message 2 with </s>"),
        ("{{ raise_exception('Too long') if loop.index > 2 }}{{ m.content }}</s>", "line 1: .*asks 'Who\\?': Too long"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ m.content", "not valid Jinja"),
    ],
)
def test_a_template_without_exact_answers_is_refused(prepare, byte_level, body, message):
    rows, template = [chat("Who?", "me", "Why?", "so")], body and f"{{% for m in messages %}}{body}{{% endfor %}}"
    with pytest.raises(KilnError, match=message):
        prepare(rows, tokenizer=byte_level(template), holdout=rows).examples("train")


def test_the_prompt_is_the_one_that_training_saw(prepare, smollm):
    rows = [chat("Who?", "Me", system="Be brief."), chat("Why?", "So", system="Be brief.")]
    prepared = prepare(rows, tokenizer=smollm, holdout=[chat("Who?", "Me", system="Shout."), chat("Who?", "Me")])
    prompt_format, encoder = prepared.prompt_format, prepared.encoder
    examples = [prepared.examples("train")[0], *prepared.examples("holdout")]
    for values, (ids, mask) in zip([{}, {"system": "Shout."}, {"system": ""}], examples, strict=True):
        assert prompt_format.prompt_ids(encoder, values, "Who?") == ids[: mask.index(True)]
    assert encoder.decode(prompt_format.stop_ids(encoder)) == "<|im_end|>"
    with pytest.raises(KilnError, match=r"no condition tone\. It has system"):
        prompt_format.prompt_ids(encoder, {"tone": "x"}, "Who?")
    assert prepare([*rows, chat("a", "b")], tokenizer=smollm, holdout=rows).prompt_format.system is None


def test_a_foreign_model_with_a_chat_template_takes_chats(smollm, gpt2, tmp_path):
    assert load_prompt_format(smollm.path).is_chat
    assert not load_prompt_format(gpt2.path).is_chat
    shutil.copyfile(smollm.path / "tokenizer_config.json", tmp_path / "tokenizer_config.json")
    PromptFormat().save(tmp_path)
    assert not load_prompt_format(tmp_path).is_chat


def test_cleaners_run_on_each_message_and_drop_whole_chats(prepare, smollm, tmp_path):
    (tmp_path / "mine.py").write_text("def polite(text):\n    return None if 'rude' in text else text")
    rows = [chat("a", " "), chat(" b  c.", "d.", "e", " f "), chat("rude", "g"), chat("h", "."), chat("i", "j")]
    cleaners = [f"{tmp_path / 'mine.py'}:polite", "collapse_whitespace", "strip_final_period"]
    prepared = prepare(rows, {"data.clean": cleaners, "data.min_chars": 4}, smollm, holdout=[chat("long", "enough")])
    assert prepared.texts("train") == prepare([chat("b c", "d", "e", "f")], {}, smollm, rows).texts("train")
    reasons = ["an empty answer", "refused by polite", "an empty answer after cleaning", "under data.min_chars"]
    assert prepared.dropped() == dict.fromkeys(reasons, 1)


@pytest.mark.parametrize(("kind", "dropped"), [("exact", 1), ("near", 2)])
def test_a_long_shared_system_message_makes_no_duplicates(prepare, chats, sentences, kind, dropped):
    system, [long] = " ".join(sentences(60, seed=1)), sentences(1, seed=2, words=200)
    twins = [chat("q", long, system=system)] * 2 + [chat("q", f"{long} more", system=system)]
    rows = [*chats(30, system), *twins, chat("q", long, system="Another")]
    assert prepare(rows, {"data.dedup": kind}).dropped() == {f"{kind} duplicate": dropped}


def test_long_chats_and_groups_stay_whole_on_one_side(prepare, sentences, smollm):
    rows = [chat(f"group {n // 2}:", "\n".join(sentences(100, n))) | {"group": n // 2} for n in range(20)]
    alone = prepare(rows, {"data.holdout.fraction": 0.5}, smollm)
    assert len(alone.examples("train")) + len(alone.examples("holdout")) == 20
    sides = [
        view["split"]
        for view in prepare(rows, {"data.holdout": {"fraction": 0.5, "group_by": "group"}}, smollm).views()
    ]
    assert sides[::2] == sides[1::2]
    assert set(sides) == {"train", "holdout"}


def test_distinct_tokens_are_counted_in_the_answers(prepare, smollm):
    rows = [chat("many different words here", "no", "again", "no"), chat("a", "yes", "a", "no")]
    prepared = prepare(rows, {"data.min_unique_tokens": 2}, smollm, holdout=rows[1:])
    assert prepared.examples("train") == prepared.examples("holdout")


def test_chats_go_with_neither_text_nor_a_prompt(prepare, chats, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(chats(1)[0]))
    (tmp_path / "notes.txt").write_text("Some notes.")
    for mixed in (prepare(tmp_path), prepare(chats(3), holdout=["plain text"])):
        with pytest.raises(KilnError, match="mixes chats and plain text"):
            mixed.texts()
    with pytest.raises(KilnError, match=r"line 1 is a chat.*prompt=null"):
        prepare(chats(3), {"prompt.template": "Q: {text}"}).texts()


def test_an_exported_data_set_has_the_labels_of_training(prepare, chats, smollm, tmp_path):
    from datasets import load_from_disk

    rows = chats(6)
    prepared = prepare(rows, tokenizer=smollm, holdout=rows[:2])
    export_dataset(prepared.kept, smollm, tmp_path / "out", pad_to=100)
    exported = load_from_disk(tmp_path / "out")["train"]
    for row, saved, (ids, mask) in zip(rows, exported, prepared.examples("train"), strict=True):
        labels = [token if has_loss else -100 for token, has_loss in zip(ids, mask, strict=True)]
        assert saved["labels"] == (labels + [-100] * 100)[:100]
        assert saved["messages"] == row["messages"]
