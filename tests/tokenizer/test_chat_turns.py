"""Every chat template in TRL's package, against transformers' rendering and TRL's masks."""

import json
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from lmkiln.data.readers.chats import chat_to_answer
from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.chat_preambles import with_preambles
from lmkiln.tokenizer.chat_template import ChatTemplate, ship_template
from lmkiln.tokenizer.chat_turns import Chat
from lmkiln.tokenizer.jinja_sandbox import TODAY
from lmkiln.tokenizer.spellings import Spellings

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
# The package has no tokenizers, so whatever looks like a special token is taken for one.
SPECIAL = r"<[|｜][^\s<>'{}]+?>|<\w+\|>|<(?:start|end)_of_\w+>|</assistant>|\[/?(?:INST|TOOL_\w+)\]"
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


SYSTEM = {"role": "system", "content": "Be brief."}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A name."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells the sky.", "parameters": CITY}}]
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": "Sleet"}
ONE = Chat([user("Name a river."), assistant("The Nile.")])
TWO = Chat([SYSTEM, *ONE.messages, user("And a hill?"), assistant("Ben Nevis.")])
CALLING = Chat([SYSTEM, user("Is it wet?"), assistant("", tool_calls=[CALL]), RESULT, assistant("Very.")], TOOLS)
THINKING = Chat(
    [
        user("Name a river."),
        assistant("The Nile.", reasoning_content="Egypt has one."),
        user("And a hill?"),
        assistant("Ben Nevis.", reasoning_content="Try Scotland."),
    ]
)


@pytest.fixture(autouse=True)
def same_day(monkeypatch):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: TODAY))


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def load(source):
    contents = dict.fromkeys([*TOKENS.values(), *re.findall(SPECIAL, source)])
    spellings = Spellings({"content": each, "id": n, "special": True} for n, each in enumerate(contents))
    return ChatTemplate(TOKENS | {"chat_template": source}, spellings)


def applied(source, messages, tools=None, spans=False, **options):
    texts, found = render_jinja_template([messages], tools, None, source, spans, **TOKENS, **options)
    return (texts[0], found[0]) if spans else texts[0]


def turns_of(examples):
    """Each answer with all the text before it."""
    return [("".join(pieces[:n]), pieces[n]) for pieces in examples for n in range(1, len(pieces), 2)]


def without_spaces(text):
    return "".join(text.split())


def check_turns(name, chat):
    """Each prompt is the one that transformers builds for that turn, and nothing that was said is lost."""
    source = source_of(name)
    template = load(source)
    [examples], uses = template.examples([chat])
    shipped, turns = with_preambles(source, uses), turns_of(examples)
    switch = {key: on for on in (True, False) if f"thinking {on}" in uses for key in ("enable_thinking", "thinking")}
    places = [n for n, message in enumerate(chat.messages) if message["role"] == "assistant"]
    for at, (prompt, answer) in zip(places, turns, strict=True):
        message, before = chat.messages[at], chat.messages[:at]
        assert prompt in possible_prompts(shipped, before, chat.tools, switch)
        assert all(each["content"] in prompt for each in before)
        assert answer.endswith(template.stop_tokens)
        parts = [
            message["content"],
            message.get("reasoning_content", ""),
            *["weather", "Oslo"] * ("tool_calls" in message),
        ]
        assert all(part in answer for part in parts)
        assert not any(each["content"] in answer for each in before if each["content"])
        assert ("Tells the sky." in prompt) == bool(chat.tools)
    return examples


def possible_prompts(source, messages, tools, switch):
    """Templates differ in the key of the reasoning, and in whether they take arguments as an object."""
    spelled = [CALL | {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]

    def forms(message):
        thought, bare = message.get("reasoning_content"), {"role": message["role"], "content": message["content"]}
        if thought:
            inline = bare | {"content": f"<think>\n{thought}\n</think>\n\n{message['content']}"}
            return [message, inline, bare | {"thinking": thought}, bare | {"reasoning": thought}]
        return [message, message | {"tool_calls": spelled} if "tool_calls" in message else message, message, message]

    for form in zip(*map(forms, messages), strict=True):
        with suppress(TypeError, TemplateError):
            yield applied(source, list(form), tools, add_generation_prompt=True, **switch)


# Their generation prompt opens a thought that no finished turn has. A turn is learned after that prompt.
OPEN_A_THOUGHT = r"(deepseek_r1_distill|deepseekv3|lfm2_2_5_v[35]|olmo3_think(_v\d)?)(_training)?|gemma4_v([6-9]|10)"
NAMED = ["gptoss", "gemma4", "glm4moe", "nemotron_3_nano", "mistral_nemo", "deepseek_r1_distill", "qwen3", "smollm2"]


@pytest.mark.parametrize(
    "name", [name if name in NAMED else pytest.param(name, marks=pytest.mark.long) for name in NAMES]
)
def test_every_template_takes_every_kind_of_chat(name):
    for chat in (TWO, CALLING, THINKING):
        check_turns(name, chat)
    [pieces] = check_turns(name, ONE)
    source, uses = source_of(name), ["strings"] * name.startswith(("idefics", "llava", "smolvlm"))
    whole = applied(with_preambles(source, uses), ONE.messages)
    # GLM ends a turn only with the next speaker's token.
    whole += "<|user|>" * (name.startswith("glm") and "training" not in name)
    assert ("".join(pieces) == whole) != bool(re.fullmatch(OPEN_A_THOUGHT, name))


@pytest.mark.parametrize(
    "name",
    [
        name if name.removesuffix("_training") in NAMED else pytest.param(name, marks=pytest.mark.long)
        for name in NAMES
        if "endgeneration" in source_of(name)
    ],
)
def test_masks_agree_with_trl(name):
    """Wherever the text is the same. TRL's may also cover the generation prompt, and what follows the end token."""
    source = source_of(name)
    template = load(source)
    for chat in (ONE, TWO, CALLING):
        [examples], uses = template.examples([chat])
        if chat is CALLING and {"tools", "calls", "system after results"} & set(uses):
            continue
        whole, spans = applied(with_preambles(source, uses), chat.messages, chat.tools, spans=True)
        if "".join(examples[-1]) != whole:
            assert re.fullmatch(OPEN_A_THOUGHT, name) or (name.startswith("mistral") and SYSTEM["content"] not in whole)
            continue
        marked = {at for start, stop in spans for at in range(start, stop)}
        for prompt, answer in turns_of(examples[-1:]):
            ours = range(len(prompt), len(prompt + answer))
            # After a result this template asks with nothing, so the model has to open its own turn.
            own = "<|turn>model" * (name.startswith("diffusion_gemma") and "Very." in answer)
            assert without_spaces("".join(whole[at] for at in ours if at not in marked)) == own
        if len(examples) == 1:
            for prompt, answer in turns_of(examples):
                marked -= set(range(len(prompt), len(prompt + answer)))
            beyond = "".join(whole[at] for at in sorted(marked))
            assert not any(each["content"] in beyond for each in chat.messages if each["content"])


@pytest.mark.parametrize(
    ("name", "stop_tokens"),
    [
        ("gptoss", ("<|return|>", "<|call|>")),
        ("gemma4", ("<turn|>", "<|tool_response>")),
        ("glm4moe", ("<|user|>", "<|observation|>")),
        ("phi3", ("<|end|>",)),
    ],
)
def test_a_template_may_have_several_end_tokens(name, stop_tokens):
    assert load(source_of(name)).stop_tokens == stop_tokens


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "deepseek_r1_distill", "nemotron_3_nano"])
def test_reasoning_is_the_same_in_a_field_and_in_tags_and_is_found_in_a_reply(name):
    template, thought = load(source_of(name)), THINKING.messages[1]
    inline = Chat([ONE.messages[0], assistant("<think>\nEgypt has one.\n</think>\n\nThe Nile.")])
    [[in_field], [in_tags], [plain]], _ = template.examples([Chat(THINKING.messages[:2]), inline, ONE])
    assert in_field == in_tags
    assert template.reply(in_field[1].removesuffix(template.stop_tokens[0])) == thought
    assert template.reply(plain[1].removesuffix(template.stop_tokens[0])) == ONE.messages[1]


@pytest.mark.parametrize(
    ("name", "turn", "cause"),
    [
        ("gptoss", assistant("", tool_calls=[CALL, CALL]), "leaves out a tool call of message 2"),
        ("llama3_1", assistant("Let me see.", tool_calls=[CALL]), "leaves out or rewrites the text of message 2"),
    ],
)
def test_what_cannot_be_put_back_stops_the_run(name, turn, cause):
    with pytest.raises(KilnError, match=f"asks 'Wet\\?': it {cause}"):
        load(source_of(name)).examples([Chat([user("Wet?"), turn], TOOLS)])


def test_call_ids_are_made_to_fit_the_template():
    call, result = CALL | {"id": "call_9x"}, RESULT | {"tool_call_id": "call_9x"}
    prompt = load(source_of("mistral_nemo")).prompt(
        chat_to_answer([user("Wet?"), assistant(None, tool_calls=[call]), result])
    )
    assert prompt.count('"000call9x"') == 2


@pytest.mark.parametrize("name", ["smollm2", "nemotron_3_nano", "gemma"])
def test_an_exported_template_writes_the_prompts_of_training_unasked(name, tmp_path):
    system = {"role": "system", "content": "{{ 7 * 7 }} {% endif %} '\"\\é\\n\n{# %}"}
    [examples], uses = load(source_of(name)).examples([Chat([system, *CALLING.messages[1:]], TOOLS)])
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": source_of(name)}))
    ship_template(tmp_path, uses, system["content"])
    shipped = json.loads((tmp_path / "tokenizer_config.json").read_text())["chat_template"]
    prompt = applied(shipped, CALLING.messages[1:-1], TOOLS, add_generation_prompt=True)
    assert prompt == turns_of(examples)[-1][0]
    assert system["content"] in prompt
    assert "7 * 7" not in applied(shipped, TWO.messages) + load(shipped).prompt(Chat(ONE.messages[:1]), True)
    assert load(shipped).examples([Chat(CALLING.messages[1:], TOOLS)])[0] == [examples]
