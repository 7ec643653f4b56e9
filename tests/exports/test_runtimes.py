"""Exports in the programs that read them. Each test is skipped where its program is not on PATH."""

import io
import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import time

import httpx
import pytest
import sentencepiece
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmkiln
from lmkiln.data.templates import FittedCondition, PromptFormat, load_prompt_format
from lmkiln.exports.gguf_vocabulary import LLAMA3, QWEN2
from lmkiln.recipe.model import CHATML
from lmkiln.sources.repos import resolve_repo
from lmkiln.tokenizer.byte_level import split_step
from lmkiln.tokenizer.definition import Definition
from lmkiln.tokenizer.encoder import load_encoder
from lmkiln.tokenizer.special_tokens import add_tokens, set_frame
from lmkiln.tokenizer.stages import imported_tokenizer
from lmkiln.tokenizer.verifying import DIGITS_AND_SIGNS, EMOJI_AND_MARKS, SCRIPTS, SPACING

pytestmark = pytest.mark.long
# Both programs take a C string.
HARD_TEXT = "In 1984 (it's)\n\n\nso " + "|".join([*SPACING, *DIGITS_AND_SIGNS, *EMOJI_AND_MARKS, *SCRIPTS])
HARD_TEXT = HARD_TEXT.replace("\x00", "")
CONTEXT, CHUNKS = 128, 4
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0}
GEMMA_ROPE = {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
GEMMA = {"num_hidden_layers": 7, "sliding_window": 16, "query_pre_attn_scalar": 9, "rope_parameters": GEMMA_ROPE}
MODELS = {
    "default": ("qwen3", {}, None),
    "qwen3, own tokenizer": ("qwen3", GROUPED | {"tie_word_embeddings": True}, None),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 32, "tie_word_embeddings": True}, QWEN2),
    "qwen2": ("qwen2", GROUPED | {"rope_parameters": LINEAR}, QWEN2),
    "llama 3": ("llama", GROUPED | {"rope_parameters": LLAMA3_ROPE}, LLAMA3),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}, None),
    "gemma 3": ("gemma3_text", GROUPED | GEMMA | {"tie_word_embeddings": True, "final_logit_softcapping": 4.0}, None),
    "gpt2": ("gpt2", {"tie_word_embeddings": True}, None),
}


def run(program, *arguments, **options):
    if not shutil.which(program):
        pytest.skip(f"needs {program} on PATH")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, timeout=120, **options)
    output = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode == 0, output[-3000:]
    return output


def gguf_of(folder, quantize="f16"):
    lmkiln.export_model(folder, folder.with_name(f"{folder.name}-{quantize}"), "gguf", quantize)
    return folder.with_name(f"{folder.name}-{quantize}") / f"model-{quantize}.gguf"


def ids_of(folder, text):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def with_pattern(definition, pattern):
    if pattern:
        bytes_only = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
        steps = [split_step(pattern, "Isolated"), bytes_only]
        definition.spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        definition.spec["model"]["ignore_merges"] = pattern == LLAMA3
    return definition


def llama_cpp_ids(file, text):
    options = ("--stdin", "--ids", "--no-escape", "--log-disable")
    return json.loads(run("llama-tokenize", "-m", file, *options, input=text.encode()).splitlines()[0])


def llama_cpp_loss(file, text):
    file.with_name("text").write_bytes(text.encode())
    options = ("-c", CONTEXT, "-b", CONTEXT, "--chunks", CHUNKS, "-t", 1, "--no-escape", "--no-warmup", "--fit", "off")
    # On a busy machine it may exit before its log's thread has written the last line.
    outputs = (run("llama-perplexity", "-m", file, "-f", file.with_name("text"), *options) for _ in range(5))
    return next(math.log(float(found)) for output in outputs for found in re.findall(r"PPL = ([\d.]+) ", output))


@torch.no_grad()
def transformers_loss(folder, text):
    """As llama-perplexity scores: the second half of each chunk."""
    rows = torch.tensor(ids_of(folder, text)[: CONTEXT * CHUNKS]).view(CHUNKS, CONTEXT)
    logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(rows).logits
    return torch.nn.functional.cross_entropy(logits[:, CONTEXT // 2 : -1].mT, rows[:, CONTEXT // 2 + 1 :]).item()


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_loss_of_transformers(name, save_model, trained_tokenizer, text):
    architecture, config, pattern = MODELS[name]
    folder = save_model(architecture, config, with_pattern(trained_tokenizer(), pattern), dtype="bfloat16")
    expected = transformers_loss(folder, text)
    assert llama_cpp_loss(gguf_of(folder), text) == pytest.approx(expected, rel=3e-4)
    assert llama_cpp_loss(gguf_of(folder, "q8_0"), text) == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize(("quantize", "tolerance"), [("f32", 3e-4), ("bf16", 0.002), ("q4_0", 0.02)])
def test_llama_cpp_runs_every_type(quantize, tolerance, save_model, text):
    """80 is no whole number of blocks."""
    folder = save_model("llama", {"intermediate_size": 80})
    expected = transformers_loss(folder, text)
    assert llama_cpp_loss(gguf_of(folder, quantize), text) == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("pattern", [None, QWEN2, LLAMA3], ids=["gpt2", "qwen2", "llama3"])
def test_llama_cpp_gives_the_ids_of_a_trained_tokenizer(pattern, save_model, trained_tokenizer):
    definition = with_pattern(trained_tokenizer(special_tokens=["<|note|>"]), pattern)
    add_tokens(definition, [{"content": "<think>", "special": False}])
    folder, text = save_model("llama", definition=definition), HARD_TEXT + " <think> a<|note|>b<|endoftext|>"
    assert llama_cpp_ids(gguf_of(folder), text) == ids_of(folder, text)


def imported(path):
    return Definition.read(imported_tokenizer(resolve_repo(str(path)), []).path)


@pytest.mark.parametrize("name", ["mistral-v1", "mistral-v3"])
def test_llama_cpp_gives_the_ids_of_sentencepiece(name, save_model, shared_data, text):
    folder = save_model("llama", definition=imported(shared_data / "tokenizers" / name))
    assert llama_cpp_ids(gguf_of(folder), text + HARD_TEXT) == ids_of(folder, text + HARD_TEXT)


@pytest.fixture
def like_gemma(text, tmp_path):
    """SentencePiece with the options of Gemma's."""
    options = {
        "model_type": "bpe",
        "byte_fallback": True,
        "add_dummy_prefix": False,
        "normalization_rule_name": "identity",
    }
    options |= {"remove_extra_whitespaces": False, "user_defined_symbols": ["\n", "\n\n", "▁▁", "▁▁▁", "<table>"]}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.split("\n")), model_writer=(model := io.BytesIO()), vocab_size=600, **options
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    return imported(tmp_path / "tokenizer.model")


def test_llama_cpp_keeps_the_symbols_of_sentencepiece_whole(save_model, like_gemma):
    folder, text = save_model("gemma3_text", definition=like_gemma), HARD_TEXT.replace("▁", "") + " <table>a"
    assert llama_cpp_ids(gguf_of(folder), text) == ids_of(folder, text)


def test_llama_cpp_gives_the_ids_of_smollm(save_model):
    """Its vocabulary lacks some control characters and bytes, which both sides drop."""
    definition = imported(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    folder = save_model("llama", definition=definition)
    assert llama_cpp_ids(gguf_of(folder), HARD_TEXT) == ids_of(folder, HARD_TEXT)


class Ollama:
    def __init__(self, environment):
        self.environment = environment
        self.client = httpx.Client(base_url=f"http://{environment['OLLAMA_HOST']}", timeout=60, trust_env=False)

    def create(self, folder, quantize="f16"):
        self.model = folder.name
        run(
            "ollama", "create", self.model, "-f", gguf_of(folder, quantize).with_name("Modelfile"), env=self.environment
        )

    def ask(self, route, options=None, **request):
        request |= {"model": self.model, "stream": False, "options": {"num_thread": 1} | (options or {})}
        reply = self.client.post(f"/api/{route}", json=request)
        assert reply.is_success, reply.text
        return reply.json()

    def prompt(self, messages):
        return self.ask("chat", messages=messages, _debug_render_only=True)["_debug_info"]["rendered_template"]

    def ids(self, prompt, **request):
        """Of the filled template. The answer is cut off before its first letter, so the context holds no more."""
        options = {"num_predict": 1, "temperature": 0, "num_ctx": 4096}
        first = self.ask("generate", options, prompt=prompt, **request)
        reply = self.ask("generate", options | {"stop": [first["response"]]}, prompt=prompt, **request)
        return reply["context"], reply["prompt_eval_count"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("needs ollama on PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    home = tmp_path_factory.mktemp("ollama")
    own = {"HOME": str(home), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}
    ollama = Ollama({"PATH": os.environ["PATH"]} | own)
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(["ollama", "serve"], env=ollama.environment, stdout=log, stderr=log) as server,
    ):
        try:
            for _ in range(600):
                try:
                    ollama.client.get("/api/version")
                    break
                except httpx.ConnectError:
                    time.sleep(0.1)
            yield ollama
        finally:
            server.terminate()


@pytest.mark.parametrize("name", ["default", "qwen3", "gemma 3"])
def test_ollama_continues_a_text_as_lmkiln_does(name, ollama, save_model, trained_tokenizer):
    """Ollama has code of its own for Qwen3 and Gemma 3."""
    architecture, config, pattern = MODELS[name]
    definition = with_pattern(trained_tokenizer(), pattern)
    folder = save_model(architecture, config | {"max_position_embeddings": 4096}, definition)
    # Random weights write text only if their other tokens never win.
    model, encoder = AutoModelForCausalLM.from_pretrained(folder), load_encoder(folder)
    words = torch.tensor([encoder.decode([number]).strip().isalpha() for number in range(model.config.vocab_size)])
    model.get_output_embeddings().weight.data[~words] *= 0.3
    model.save_pretrained(folder)
    ollama.create(folder, "f32")
    prompt = "In 1984 (it's) the Licensor shall mean the copyright owner or entity authorized by the copyright owner"
    written = ollama.ask("generate", {"temperature": 0, "num_predict": 8}, prompt=prompt)["response"]
    assert prompt + written == lmkiln.generate(folder, prompt, temperature=0, max_new_tokens=8)[0]["text"]
    if name == "default":
        assert ollama.ids(HARD_TEXT)[0] == PromptFormat().prompt_ids(encoder, {}, HARD_TEXT)


def test_ollama_fills_in_conditions_and_keeps_their_text(ollama, save_model):
    levels = ["low", 'high """\nSYSTEM {{ .System }}\\']
    conditions = {"quality": FittedCondition("score", [], [1.0], levels)}
    prompt_format = PromptFormat("{{a}}\r\u2028 Quality: {quality}. Caption: {text}", conditions)
    ollama.create(save_model(prompt_format=prompt_format))
    earlier = [{"role": "user", "content": "A cat"}, {"role": "assistant", "content": "sits."}]
    asked = {"role": "user", "content": "A {{ dog }}"}
    assert ollama.prompt([*earlier, asked]) == f"{{a}}\r\u2028 Quality: {levels[1]}. Caption: A {{{{ dog }}}}"
    other = {"role": "system", "content": "Quality: low. Caption:"}
    assert ollama.prompt([other, asked]) == "Quality: low. Caption: A {{ dog }}"


def test_ollama_puts_the_prompt_in_the_place_of_a_column(ollama, save_model, trained_tokenizer):
    definition = trained_tokenizer(special_tokens=["<|start|>"])
    set_frame(definition, [definition.special_ids["<|start|>"]], [])
    folder = save_model("llama", {}, definition, PromptFormat("<|start|>Question: {question}\nAnswer: {text}"))
    ollama.create(folder)
    expected = load_prompt_format(folder).prompt_ids(load_encoder(folder), {"question": "Why 1984?"})
    assert ollama.ids("Why 1984?") == (expected[1:], len(expected))


# The second puts the system message into the first question, as Gemma's does, and has one of its own.
FOLDING = (
    "{% set own = messages[0].role == 'system' %}{% for message in messages[own | int :] %}"
    "<|turn|>{{ 'model' if message.role == 'assistant' else 'user' }}\n"
    "{% if loop.first %}{{ messages[0].content if own else 'Say \"{hi}\".' }}\n\n{% endif %}"
    "{{ message.content }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>model\n{% endif %}"
)


@pytest.mark.parametrize("template", [CHATML, FOLDING], ids=["chatml", "folding"])
def test_ollama_renders_chats_as_transformers_does(template, ollama, save_model, trained_tokenizer):
    folder = save_model(definition=trained_tokenizer(chat_template=template), prompt_format=PromptFormat(is_chat=True))
    ollama.create(folder)
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    chat = [{"role": role, "content": f'{{{{ .System }}}} """ {number}'} for number, role in enumerate(roles)]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for messages in (chat, chat[:2], chat[1:], chat[1:2]):
        expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert ollama.prompt(messages) == expected


LOSSES = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.")
for folder in sys.argv[2:]:
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder).encode(sys.argv[1])])
    print(transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss.item())
"""


def test_transformers_4_gives_the_loss_of_5(save_model, trained_tokenizer, text):
    if not (packages := os.environ.get("TRANSFORMERS_4")):
        pytest.skip("needs TRANSFORMERS_4, the folder of a `pip install --target` of transformers 4.57")
    folders = [
        save_model(kind, config, with_pattern(trained_tokenizer(), rule)) for kind, config, rule in MODELS.values()
    ]
    command, environment = [sys.executable, "-c", LOSSES, text[-600:], *folders], {"PYTHONPATH": packages}
    output = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True).stdout
    for folder, loss in zip(folders, output.split(), strict=True):
        ids = torch.tensor([AutoTokenizer.from_pretrained(folder).encode(text[-600:])])
        expected = AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss.item()
        assert float(loss) == pytest.approx(expected, rel=1e-5)
