"""The card's example, which gives the model the prompt that it was trained on and needs only transformers."""

import json
from pathlib import Path

from lmkiln.corpus.framing import FRAMING_FILE, WITHHELD, Framing, opening_id
from lmkiln.recipe.prompt import TEXT, Placeholder, parse_template
from lmkiln.tokenizer.encoder import load_encoder

NEW_TOKENS = 64
# Our sLSTM models, which transformers does not know.
OWN_ARCHITECTURES = {"xlstm_slstm": "import lmkiln.models.slstm  # needs lmkiln[xlstm]"}


def usage_example(folder: Path, framing: Framing, repo: str) -> str:
    config = json.loads((folder / "config.json").read_bytes())
    context_length = config.get("max_position_embeddings") or config.get("n_positions")
    room = f"min({NEW_TOKENS}, {context_length} - length)" if context_length else NEW_TOKENS
    lines = [
        *filter(None, [OWN_ARCHITECTURES.get(config.get("model_type"))]),
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "",
        f"repo = {_literal(repo)}",
        "tokenizer = AutoTokenizer.from_pretrained(repo)",
        "model = AutoModelForCausalLM.from_pretrained(repo)",
        "",
        *(_chat_inputs(framing) if framing.is_chat else _text_inputs(folder, framing)),
        "length = inputs.input_ids.shape[1]",
        f"output = model.generate(**inputs, max_new_tokens={room})",
        "print(tokenizer.decode(output[0, length:], skip_special_tokens=True))",
    ]
    return "\n".join(lines)


def _chat_inputs(framing: Framing) -> list[str]:
    system = '{"role": "system", "content": "The system message"}, ' if framing.system == WITHHELD else ""
    return [
        f'messages = [{system}{{"role": "user", "content": "Hello!"}}]',
        'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")',
    ]


def _text_inputs(folder: Path, framing: Framing) -> list[str]:
    if not (prompt := _example_prompt(framing)):
        return [
            f"prompt = {_opening(folder)}  # add the start of a text, for the model to continue",
            'inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")',
        ]
    encoder = load_encoder(folder)
    opens = any(prompt.startswith(token) and id_ == encoder.start_id for token, id_ in encoder.special_ids.items())
    return [
        f"prompt = {_literal(prompt)}",
        f'inputs = tokenizer(prompt, {"add_special_tokens=False, " * opens}return_tensors="pt")',
    ]


def _opening(folder: Path) -> str:
    """A base may name a start token that its tokenizer does not add, and that training then did not see."""
    if not (folder / FRAMING_FILE).exists():
        return "tokenizer.bos_token or tokenizer.eos_token"
    encoder = load_encoder(folder)
    return _literal(encoder.decode([opening_id(encoder)]))


def _example_prompt(framing: Framing) -> str:
    """Each condition at its last level, any other placeholder as its name. The last space belongs to the text."""
    parts = parse_template(framing.template or "{text}")
    before = parts[: parts.index(Placeholder(TEXT))]
    filled = (part if isinstance(part, str) else framing.levels.get(part.name, [part.name])[-1] for part in before)
    return "".join(filled).rstrip(" ")


def _literal(text: str) -> str:
    """JSON's strings are Python's too."""
    return json.dumps(text, ensure_ascii=False)
