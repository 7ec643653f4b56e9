"""Registered versions, trained and registered by the real graph, as MLflow loads and serves them."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import mlflow
import psutil
import pytest
import torch
from mlflow.exceptions import MlflowException
from mlflow.types.llm import ChatCompletionResponse
from transformers import AutoModelForCausalLM, AutoTokenizer

from lmkiln.evaluation.generation import Completion, TextGenerator
from lmkiln.pipeline.context import Context
from lmkiln.pipeline.graph import prepare, train_model
from lmkiln.recipe.loading import load_recipe
from lmkiln.runtime.addresses import free_port
from lmkiln.tracking.server import tracking_uri

TINY = {
    "model": {"depth": 1, "context_length": 128, "config": {"hidden_size": 32, "num_attention_heads": 2}},
    "train": {"steps": 80, "batch_size": 8},
    "sampling": {"temperature": 0, "max_new_tokens": 40},
}
ASKS, ANSWER = [{"role": "user", "content": "Is day 7 wet?"}], "No, it is sunny."


def registered(name, rows, folder, settings):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    spec, context = load_recipe([], TINY | {"name": name, "data.source": folder} | settings), Context()
    exported = train_model(context, spec, prepare(context, spec)).candidate.evaluated.model
    return f"models:/{name}@champion", exported.path


@pytest.fixture(autouse=True)
def registry():
    """Only once the models are registered, since lmkiln would take this for another server."""
    mlflow.set_tracking_uri(tracking_uri())
    yield
    mlflow.set_tracking_uri(None)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    turns = [[("user", f"Is day {n} wet?"), ("assistant", ANSWER)] for n in range(200)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    settings = {"tokenizer": {"vocab_size": 280, "chat_template": "chatml"}}
    return registered("served-chat", rows, tmp_path_factory.mktemp("chats"), settings)


@pytest.fixture(scope="module")
def weather(tmp_path_factory):
    rows = [{"text": f"The sky is {'grey' if n % 2 else 'blue'} on day {n}.", "wet": n % 2} for n in range(200)]
    conditions = {"day": {"column": "wet", "thresholds": [0.5], "levels": ["dry", "wet"]}}
    settings = {"tokenizer.vocab_size": 290, "prompt": {"template": "Weather {day}: {text}", "conditions": conditions}}
    return registered("served-weather", rows, tmp_path_factory.mktemp("weather"), settings)


def test_a_chat_is_answered_as_transformers_answers_it(chat):
    messages = [*ASKS, {"role": "assistant", "content": "Maybe."}, *ASKS]
    tokenizer, reference = AutoTokenizer.from_pretrained(chat[1]), AutoModelForCausalLM.from_pretrained(chat[1])
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        new = reference.generate(**inputs)[0, inputs.input_ids.shape[1] :]
    model = mlflow.pyfunc.load_model(chat[0])
    reply = ChatCompletionResponse.from_dict(model.predict({"messages": messages}))
    assert reply.choices[0].message.content == tokenizer.decode(new, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (inputs.input_ids.shape[1], len(new))

    def answer(**settings):
        (choice,) = model.predict({"messages": ASKS, **settings})["choices"]
        return choice["message"]["content"], choice["finish_reason"]

    assert answer(stream=False, presence_penalty=0.0, stop=None) == (ANSWER, "stop")
    assert answer(stop=["sunny", ", "]) == ("No", "stop")
    assert answer(max_tokens=1)[1] == answer(max_completion_tokens=1)[1] == "length"
    assert answer(temperature=9, seed=1) == answer(temperature=9, seed=1) != answer(temperature=9, seed=2)


@pytest.mark.parametrize(
    ("written", "content"),
    [
        ('Looking.\n<tool_call>\n{"name": "sky", "arguments": {"day": {"name": "sky"}}}\n</tool_call>', "Looking."),
        ('<|python_tag|>{"name": "sky", "parameters": {"day": {"name": "sky"}}}', None),
        ('[TOOL_CALLS] [{"name": "sky", "arguments": {"day": {"name": "sky"}}}]', None),
    ],
)
def test_tools_reach_the_prompt_and_a_call_comes_back_as_one(chat, monkeypatch, written, content):
    prompts = []

    def complete(generator, asked, seed):
        prompts.append(generator.encoder.decode(asked[0]))
        return [Completion(written, 9, False)]

    monkeypatch.setattr(TextGenerator, "complete", complete)
    model, tools = mlflow.pyfunc.load_model(chat[0]), [{"type": "function", "function": {"name": "sky"}}]
    (choice,) = model.predict({"messages": ASKS, "tools": tools})["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (content, "tool_calls")
    assert call["function"] == {"name": "sky", "arguments": '{"day": {"name": "sky"}}'}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Dry."}
    model.predict({"messages": [*ASKS, choice["message"], result], "tools": tools})
    assert '"sky"' in prompts[0] and '{"day": {"name": "sky"}}' in prompts[1] and "Dry." in prompts[1]
    assert model.predict({"messages": ASKS})["choices"][0]["message"] == {"role": "assistant", "content": written}


def test_a_completion_follows_its_conditions_and_does_not_echo_the_prompt(weather):
    model = mlflow.pyfunc.load_model(weather[0])
    reply = model.predict({"prompt": ["The sky", ""], "conditions": {"day": "wet"}, "stop": " on"})
    assert (reply["object"], [each["text"] for each in reply["choices"]]) == (
        "text_completion",
        [" is grey", "The sky is grey"],
    )
    drawn = model.predict({"prompt": "", "n": 8, "seed": 0, "stop": " on"})["choices"]
    assert {(each["conditions"]["day"], each["text"]) for each in drawn} == {
        ("dry", "The sky is blue"),
        ("wet", "The sky is grey"),
    }
    as_chat = {"messages": [{"role": "user", "content": ""}], "conditions": {"day": "dry"}, "stop": " on"}
    assert model.predict(as_chat)["choices"][0]["message"] == {"role": "assistant", "content": "The sky is blue"}
    assert model.predict(["The sky"])[0].startswith(" is ")

    mistakes = {
        "day has no level damp": {"prompt": "", "conditions": {"day": "damp"}},
        "not trained on chats": {"messages": [*ASKS, *ASKS]},
        "which has no role": {"messages": [{"content": "Hi"}]},
        "stream cannot be used": {"prompt": "", "stream": True},
        "logit_bias cannot be used: it is not supported": {"prompt": "", "logit_bias": {"1": 5}},
        "prompt cannot be used": {"prompt": [1, 2]},
        "temperature": {"prompt": "", "temperature": -1},
        "either messages": {"input": None},
        "the model sees only 128": {"prompt": "§" * 200},
        "128 texts at most": {"prompt": "", "n": 10**9},
    }
    for said, request in mistakes.items():
        with pytest.raises(MlflowException, match=said):
            model.predict(request)


@pytest.mark.long
def test_mlflows_own_server_answers_a_chat(chat, tmp_path):
    port, programs = free_port(), os.path.dirname(sys.executable)  # noqa: PTH120
    command = f"mlflow models serve -m {chat[0]} --env-manager local --host 127.0.0.1 --port {port}".split()
    environment = os.environ | {"MLFLOW_TRACKING_URI": tracking_uri(), "PATH": f"{programs}:{os.environ['PATH']}"}
    with (log := tmp_path / "log").open("w") as output:
        server = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT, cwd=tmp_path)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client:
            deadline, reply = time.monotonic() + 300, None
            while not reply:
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
                with suppress(httpx.ConnectError):
                    reply = client.post("/invocations", json={"model": "any", "messages": ASKS}).json()
            assert reply["choices"][0]["message"] == {"role": "assistant", "content": ANSWER}
            assert (reply["object"], reply["choices"][0]["finish_reason"]) == ("chat.completion", "stop")
            asked = ASKS[0]["content"]
            assert client.post("/invocations", json={"prompt": asked}).json()["choices"][0]["text"] == ANSWER
            assert client.post("/invocations", json={"inputs": [asked]}).json() == {"predictions": [ANSWER]}
            refused = client.post("/invocations", json={"messages": ASKS, "stream": True})
            assert refused.status_code == 400 and "stream cannot be used" in refused.json()["message"]
    finally:
        with suppress(psutil.Error):
            for process in (*server.children(recursive=True), server):
                process.kill()
        server.wait()
