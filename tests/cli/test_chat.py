"""lmkiln chat, generate(messages=...), and what a run prints of its samples, with a tiny model of random weights."""

import json
import shlex

import pytest
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from typer.testing import CliRunner

import lmkiln
from lmkiln.cli.app import app
from lmkiln.evaluation import generation
from lmkiln.evaluation.summary_text import summary_text
from lmkiln.runtime.errors import KilnError

TOOLS = [{"name": "sky", "description": "Tells the weather."}]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("chat")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=200, **sizes)).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def prompts(monkeypatch):
    """Those that reach the model."""
    seen, real = [], generation.continue_prompts
    monkeypatch.setattr(generation, "continue_prompts", lambda *given: seen.extend(given[1]) or real(*given))
    return seen


def chat(model, lines, *options):
    result = CliRunner().invoke(app, ["chat", model, "--max-new-tokens=2", "--seed=0", *options], "\n".join(lines))
    assert result.exit_code == 0, result.exception
    return result


def test_each_turn_sees_the_earlier_ones_as_transformers_would_show_them(model, tokenizer, prompts):
    first, _, _ = chat(model, ["Hi", "", "And?", "/reset", "Anew"], "--system=Be brief.").stdout.splitlines()
    said = [("system", "Be brief."), ("user", "Hi"), ("assistant", first), ("user", "And?")]
    chats = [
        [{"role": role, "content": text} for role, text in each]
        for each in (said[:2], said, [said[0], ("user", "Anew")])
    ]
    assert prompts == [tokenizer.apply_chat_template(each, add_generation_prompt=True)["input_ids"] for each in chats]


def test_a_long_conversation_forgets_its_start_and_says_so(model, tokenizer, prompts):
    result = chat(model, [f"Question {n}: " + "why " * 30 for n in range(5)], "--system=Be brief.")
    last = tokenizer.decode(prompts[-1])
    assert ["Be brief." in last, "Question 0" in last, "Question 3" in last] == [True, False, True]
    assert "earlier turns are forgotten" in result.stderr


def test_tools_and_results_reach_the_model(model, tokenizer, prompts, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    chat(model, ["Wet?", "/result Sleet"], f"--tools={tmp_path / 'tools.json'}")
    assert "<tool_response>\nSleet" in tokenizer.decode(prompts[1])
    [sample] = lmkiln.generate(model, messages=[{"from": "human", "value": "Wet?"}], tools=TOOLS, max_new_tokens=2)
    assert prompts[2] == prompts[0]
    assert "Tells the weather." in tokenizer.decode(prompts[0])
    assert sample["message"] == {"role": "assistant", "content": sample["text"]}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"messages": []}, "nothing to answer"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "message 1 of messages has the role 'robot'"),
        ({"messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi"}, "Leave out prompt"),
        ({"prompt": "Hi", "tools": [{}]}, "has no name"),
    ],
)
def test_a_bad_request_is_refused_before_the_model_is_looked_for(given, cause):
    with pytest.raises(KilnError, match=cause):
        lmkiln.generate("no/model", **given)


def printed(sample):
    summary = dict.fromkeys(["mlflow_url", "published", "model_dir", "verdict", "champion_version"], "")
    summary |= {"outcome": "promoted", "promoted": True, "name": "a", "model_version": 1, "conditions": {}}
    summary |= {"metrics": {"holdout_loss": 1, "holdout_bits_per_byte": 1}, "samples": [{"conditions": {}} | sample]}
    return summary_text(summary).splitlines()


def test_a_run_prints_a_chat_as_turns_and_a_command_with_all_that_the_prompt_needs():
    lines = printed({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A\nB"}]})
    assert (lines[1:3], lines[-1]) == (["  User: Hi", "  Assistant: A\\nB"], "Try it: lmkiln chat a@1")
    command = printed({"fields": {"question": "Who's\n$THERE?"}, "text": "Me"})[-1].removeprefix("Try it: ")
    assert shlex.split(command) == ["lmkiln", "generate", "a@1", "--condition", "question=Who's $THERE?"]
