"""Ollama's Modelfile: the prompt that the model was trained on as a Go template, its stop tokens and its sampling.

A Jinja template is a program, and is not translated. It renders a few chats, and the wording around their messages
becomes the Go template, which is then checked against a longer chat.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lmkiln.data.templates import PromptFormat
from lmkiln.exports.gguf_architectures import NotConvertible
from lmkiln.recipe.prompt import TEXT, Placeholder, parse_template
from lmkiln.recipe.schema import Sampling
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import printable
from lmkiln.tokenizer.chat_turns import Chat
from lmkiln.tokenizer.encoder import Encoder

MARKER = "LmkilnMessage"
ESCAPES = {"\n": r"\n", '"': r"\x22", "\\": r"\\"}
# A model that does not chat begins anew with each message.
LAST_PROMPT = (
    '{{ $prompt := "" }}{{ range .Messages }}{{ if eq .Role "user" }}{{ $prompt = .Content }}{{ end }}{{ end }}'
)


@dataclass(frozen=True)
class Template:
    source: str
    adds_start: bool
    """Whether the runtime is to put the start token before it."""
    usage: Sequence[str] = ()


def template_of(prompt_format: PromptFormat, encoder: Encoder, opening: str) -> Template:
    """`opening` goes before wording that does not begin with a special token."""
    if prompt_format.is_chat:
        return _chat_template(encoder, prompt_format.system, opening)
    return _text_template(prompt_format, encoder, opening)


def modelfile(gguf: str, template: Template, stops: Sequence[str], sampling: Sampling, is_chat: bool) -> str:
    # Ollama's own default is a penalty of 1.1, so even none is stated.
    options = {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}
    options["repeat_penalty"] = sampling.repetition_penalty
    # The default length suits a run's samples. An answer ends by itself.
    if not is_chat or sampling.max_new_tokens != Sampling().max_new_tokens:
        options["num_predict"] = sampling.max_new_tokens
    notes = ["Load it with: ollama create NAME -f Modelfile", *template.usage]
    if sampling.no_repeat_ngram_size:
        notes.append(f"Ollama has nothing like the model's no_repeat_ngram_size of {sampling.no_repeat_ngram_size}.")
    lines = [
        *(f"# {printable(note)}" for note in notes),
        f"FROM ./{gguf}",
        f'TEMPLATE """{template.source}"""',
        # A value has no escapes. The file's own end tokens stop the model in any case.
        *(f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop),
        *(f"PARAMETER {name} {value}" for name, value in options.items()),
    ]
    return "\n".join(lines) + "\n"


def _text(wording: str) -> str:
    """Braces would start an action and quotes end the template. Ollama drops what is not printable."""
    if "{" not in wording and '"' not in wording and wording.replace("\n", "").isprintable():
        return wording
    escaped = (ESCAPES.get(each, each if each.isprintable() else f"\\U{ord(each):08x}") for each in wording)
    return '{{ "' + "".join(escaped) + '" }}'


def _start_token(encoder: Encoder) -> str:
    return "" if encoder.start_id is None else encoder.decode([encoder.start_id])


def _beginning(wording: str, encoder: Encoder, opening: str) -> str:
    """Without the start token, which the runtime adds."""
    is_plain = not encoder.spellings.pattern.match(wording) and not wording.startswith(" ")
    return opening * is_plain + wording.removeprefix(_start_token(encoder))


def _text_template(prompt_format: PromptFormat, encoder: Encoder, opening: str) -> Template:
    """The user's prompt fills the template's one column, or else begins the text."""
    parts, levels = parse_template(prompt_format.template or "{text}"), prompt_format.levels
    parts = parts[: parts.index(Placeholder(TEXT))]
    free = [part for part in parts if isinstance(part, Placeholder) and part.name not in levels]
    adds_start = encoder.start_id is not None
    if len(free) > 1:
        usage = ["The prompt is this template, filled in up to {text}:", repr(prompt_format.template)]
        return Template(LAST_PROMPT + opening + "{{ $prompt }}", adds_start, usage)
    wording = [part if isinstance(part, str) else levels.get(part.name, [""])[-1] for part in parts]
    at = parts.index(free[0]) if free else len(parts)
    before, after = "".join(wording[:at]), "".join(wording[at + 1 :])
    # A space belongs to the word that follows it. Where none does, the model writes both.
    space = before[len(before.rstrip(" ")) :]
    before = before.removesuffix(space)
    head = _text(_beginning(before, encoder, opening) if parts or adds_start else encoder.end_token)
    usage = [f"The prompt takes the place of {{{free[0].name}}}." if free else "The prompt begins the text."]
    if chosen := [part.name for part in parts if isinstance(part, Placeholder) and part.name in levels]:
        usage += [f"{name} is set to the last of its levels: {', '.join(levels[name])}." for name in chosen]
    if chosen and not set(map(Placeholder, chosen)) & set(parts[at:]):
        usage.append(f"For other levels, put them in this, and send it as the system message: {before!r}")
        head = "{{ if .System }}" + opening + "{{ .System }}{{ else }}" + head + "{{ end }}"
    prompt = "{{ if $prompt }}" + space + "{{ $prompt }}{{ end }}"
    return Template(LAST_PROMPT + head + prompt + _text(after.rstrip(" ")), adds_start, usage)


def _chat_template(encoder: Encoder, system: str | None, opening: str) -> Template:
    def around(*roles: str) -> list[str]:
        """The wording before, between and after the messages."""
        messages = [{"role": role, "content": f"{MARKER}{number}"} for number, role in enumerate(roles)]
        default = [{"role": "system", "content": system}] if system and roles[0] != "system" else []
        rendered = encoder.spellings.reveal(encoder.chat_template.prompt(Chat([*default, *messages])))
        wording = re.split(rf"{MARKER}(\d)", rendered)
        if wording[1::2] != list(map(str, range(len(roles)))):
            raise _no_go_template("it leaves out, repeats or moves a message")
        return wording[::2]

    turn = ("user", "assistant")
    head, to_assistant, to_user, tail = around(*turn, "user")
    expected: dict[tuple[str, ...], list[str]] = {("user",): [head, tail]}
    expected[*turn, *turn, "user"] = [head, *[to_assistant, to_user] * 2, tail]
    try:
        system_head, system_tail, _ = around("system", "user")
        expected["system", *turn, "user"] = [system_head, system_tail, to_assistant, to_user, tail]
    except KilnError:
        # The template has no place for a system message, so it begins the first question.
        system_head, system_tail = head, "\n\n"
    if any(around(*roles) != wording for roles, wording in expected.items()):
        raise _no_go_template("what it writes around a message depends on the length of the chat")
    source = [
        "{{ if .System }}", _text(_beginning(system_head, encoder, opening)), "{{ .System }}", _text(system_tail),
        "{{ else }}", _text(_beginning(head, encoder, opening)), "{{ end }}",
        '{{ range $i, $message := .Messages }}{{ if ne .Role "system" }}{{ .Content }}',
        "{{ $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{ if eq .Role "assistant" }}{{ if not $last }}', _text(to_user), "{{ end }}",
        "{{ else if $last }}", _text(tail), "{{ else }}", _text(to_assistant), "{{ end }}{{ end }}{{ end }}",
    ]  # fmt: skip
    start = _start_token(encoder)
    return Template("".join(source), bool(start) and head.startswith(start))


def _no_go_template(cause: str) -> NotConvertible:
    return NotConvertible(
        f"its chat template has no equal in Ollama, since {cause}. Train it with tokenizer.chat_template=chatml."
    )
