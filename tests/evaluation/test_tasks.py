import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from lmkiln.data.templates import PromptFormat
from lmkiln.evaluation.gate import Finding
from lmkiln.evaluation.scored_model import ScoredModel
from lmkiln.evaluation.tasks import choice, verdicts
from lmkiln.evaluation.tasks.generate import MATCHES
from lmkiln.evaluation.tasks.kinds import TASK_KINDS, prepare_task, task_scores
from lmkiln.recipe.evaluation import TASK_KEYS, Gate, TaskSettings
from lmkiln.recipe.loading import load_recipe
from lmkiln.runtime.errors import KilnError

WORDS = ["red", "sky", "über", "42", "a cat", "Yes.", "日本"]
CHOICE = {"kind": "choice", "prompt": "{query}\nAnswer:", "choices": "choices", "answer": "gold"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = (
        tmp_path_factory.mktemp("model"),
        AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
    )
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, tie_word_embeddings=True, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "weights")
    tokenizer.save_pretrained(folder / "tokenizer")
    from lmkiln.sources.repos import resolve_repo
    from lmkiln.tokenizer.stages import imported_tokenizer

    imported = imported_tokenizer(resolve_repo(str(folder / "tokenizer")), [])
    return ScoredModel(folder / "weights", imported.path, PromptFormat(), 64)


@pytest.fixture
def task(tmp_path):
    def make(content, suffix="jsonl", **settings):
        text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
        (path := tmp_path / f"questions.{suffix}").write_text(text, newline="")
        return prepare_task("t", TaskSettings(source=str(path), **settings))

    return make


def questions(count):
    draw = random.Random(0)
    return [
        {
            "query": " ".join(draw.choices(WORDS, k=draw.randrange(1, 9))),
            "choices": draw.sample(WORDS, 3),
            "gold": draw.randrange(3),
        }
        for _ in range(count)
    ]


def test_every_kind_has_its_keys():
    assert TASK_KINDS.keys() == TASK_KEYS.keys()


def test_a_choice_has_the_log_likelihood_of_a_plain_forward_pass(model, task):
    rows, tokenizer = questions(6), AutoTokenizer.from_pretrained(model.tokenizer)
    plain, wanted = AutoModelForCausalLM.from_pretrained(model.folder), []
    for prompt, each in ((f"{row['query']}\nAnswer:", each) for row in rows for each in row["choices"]):
        start, ids = len(tokenizer.encode(prompt)), torch.tensor(tokenizer.encode(f"{prompt} {each}"))
        wanted.append(
            plain(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None]).sum().item()
        )
    assert choice.log_likelihoods(model, task(rows, **CHOICE).exam.questions, "cpu") == pytest.approx(wanted, abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("metric", ["acc", "acc_norm"])
def test_a_choice_task_scores_as_lm_eval_does(model, task, tmp_path, metric):
    ours = task(questions(80), **CHOICE, normalize=metric == "acc_norm")
    files = {"data_files": {"test": str(tmp_path / "questions.jsonl")}, "cache_dir": str(tmp_path)}
    harness = {"task": "mine", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    harness |= {"output_type": "multiple_choice", "doc_to_text": "{{query}}\nAnswer:", "doc_to_choice": "choices"}
    harness |= {"doc_to_target": "gold", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
    (tmp_path / "mine.yaml").write_text(json.dumps(harness))
    theirs = prepare_task("t", TaskSettings(kind="lm_eval", task=str(tmp_path / "mine.yaml"), metric=metric))
    scores = task_scores(model, "tiny", {"ours": ours, "theirs": theirs}, "cpu")
    assert 0 < scores["ours"].score == scores["theirs"].score < 1
    assert [(each.shown, each.answer) for each in theirs.exam.questions] == [
        (each.shown, each.answer) for each in ours.exam.questions
    ]


def test_a_spreadsheet_gives_the_same_questions(task):
    rows = [
        {"query": "Is it, then?", "choices": ["no", "yes"], "gold": 1},
        {"query": "And 2?", "choices": ["a b", "c"], "gold": 0},
    ]
    sheet = "\ufeffQuery;Left;Right;Gold\r\nIs it, then?;no;yes;B\r\n\r\nAnd 2?;a b;c;a b\r\n"
    assert task(sheet, "csv", **CHOICE | {"choices": ["left", "right"]}).exam == task(rows, **CHOICE).exam


def test_an_answer_that_could_mean_two_choices_is_refused(task):
    with pytest.raises(KilnError, match=r"line 1: the answer .* could mean two choices"):
        task([{"query": "3 - 2?", "choices": ["1", "5"], "gold": "1"}], **CHOICE)


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_generated_answer_is_the_greedy_one(model, task, is_chat):
    tokenizer, plain = (
        AutoTokenizer.from_pretrained(model.tokenizer),
        AutoModelForCausalLM.from_pretrained(model.folder),
    )
    asked = [{"role": "user", "content": "Why"}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False) if is_chat else "Why"
    # A plain text follows the end of another, as in training.
    ids = torch.tensor([[tokenizer.eos_token_id] * (not is_chat) + tokenizer.encode(prompt)])
    answer = tokenizer.decode(plain.generate(ids, do_sample=False, max_new_tokens=3)[0, ids.shape[1] :])
    rows = [{"q": "Why", "a": answer}, {"q": "Why", "a": "something else"}]
    exam = task(rows, kind="generate", prompt="{q}", answer="a", max_new_tokens=3)
    prompted = ScoredModel(model.folder, model.tokenizer, PromptFormat(is_chat=is_chat), 64)
    assert task_scores(prompted, is_chat, {"t": exam}, "cpu")["t"].score == 0.5


@pytest.mark.parametrize(
    ("match", "right", "accepted", "refused"),
    [
        ("exact", "New York", " new  york.", "New York City"),
        ("contains", "New York", "It is in new york, I think", "York"),
        ("number", "So 3+4=7\n#### 1200", "He has 5, and then $1,200.00.", "1200 less 1"),
        ("number", "-3", "It is -3.", "5-3"),
        (
            "tool_call",
            '{"name": "f", "arguments": {"a": 1, "b": 2}}',
            '[{"function": {"name": "f", "arguments": "{\\"b\\": 2, \\"a\\": 1}"}}]',
            '{"name": "f"}',
        ),
    ],
)
def test_how_answers_are_matched(match, right, accepted, refused):
    assert MATCHES[match](accepted, right) and not MATCHES[match](refused, right) and not MATCHES[match]("", right)


@pytest.mark.parametrize(
    ("holdout", "ours", "gate", "wins"),
    [
        (Finding(True, ""), 0.495, {}, True),
        (Finding(True, ""), 0.48, {}, False),
        (Finding(False, "", is_close=True), 0.6, {}, False),
        (Finding(False, "", is_close=True), 0.6, {"metric": "t"}, True),
        (Finding(False, ""), 0.6, {"metric": "t"}, False),
        (Finding(True, ""), 0.5, {"metric": "t"}, False),
        (Finding(True, ""), 0.6, {"require": {"t": 0.7}}, False),
    ],
)
def test_a_candidate_must_win_on_the_metric_and_lose_nowhere(holdout, ours, gate, wins):
    assert verdicts.against_champion(holdout, {"t": ours}, {"t": 0.5}, 1, Gate(**gate)).wins == wins


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        ({"gate.metric": "faq"}, "names the task faq"),
        ({"evaluate.tasks.t": {"kind": "choice", "source": "x"}}, "needs answer, choices"),
        ({"evaluate.tasks.t": {"kind": "function", "function": "a:b", "match": "exact"}}, "takes no match"),
    ],
)
def test_a_wrong_task_is_refused_with_the_recipe(overrides, says):
    with pytest.raises(KilnError, match=says):
        load_recipe("demo", overrides)
