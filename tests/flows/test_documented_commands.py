"""Types the manual's commands and trains its recipes, on small stand-ins for the user's files and for the Hub."""

import base64
import csv
import json
import pydoc_data.topics
import random
import re
import shutil

import pytest
import sentencepiece
import torch

from lmkiln.models.building import new_model
from lmkiln.sources.synthetic import synthetic_captions
from lmkiln.tokenizer.byte_level import BYTE_CHARACTERS
from tests.docs.pages import PAGES, commands, recipes
from tests.hub_stand_in import hub_stand_in

pytestmark = pytest.mark.long
PROSE = [text for _, text in sorted(pydoc_data.topics.topics.items())][:30]
MODELS = ["openai-community/gpt2", "google-t5/t5-small", *(f"HuggingFaceTB/SmolLM2-135M{k}" for k in ("", "-Instruct"))]
# They need more machines, or give only the form of a command.
NOT_TYPED = re.compile(r"train\.hosts|SCHEDULER|train-lm/own --watch +# from anywhere|\[RECIPE")
SMALLER = {
    r"train\.minutes=\d+|train\.steps=\d+": "train.steps=2",
    r'"train.steps": \d+': '"train.steps": 2',
    r"model\.depth=12": "model.depth=2",
    r"init stories && cd stories": "init new-project",
    r"runs books": "runs text",
    r"(architecture=\w+|train music \S+)": r"\1 train.steps=2",
    r"train text data.source=stories/( +#.*| model.depth=2.*)": "train text data.source=stories/ train.steps=2",
    r"/path/to/|s3://corpora/": "",
    r"promote news 3": "promote news 1",
    r"\./my-model": "base",
}
# These use the models of the pages before them.
IN_ORDER = sorted(PAGES, key=lambda page: page.name in ("fine-tuning.md", "reviewing.md"))


def made_smaller(text):
    for pattern, replacement in SMALLER.items():
        text = re.sub(pattern, replacement, text)
    return text


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_texts(folder):
    for name in ("stories", "books", "texts", "news", "code", "data"):
        (folder / name).mkdir()
        for number, text in enumerate(PROSE):
            (folder / name / f"{number}.txt").write_text(text, "utf-8")
    (folder / "news.txt").write_text(PROSE[0], "utf-8")
    (folder / "classes.txt").write_text("a dog\na cat\n")
    (folder / "books.yaml").write_text("name: books\ndata: {source: books/}\nmodel: {context_length: 32}")
    (folder / ".env").write_text(f"CORPUS_URL={folder / 'texts/1.txt'}")


def write_tables(folder):
    table, draw = synthetic_captions().slice(0, 300).to_pydict(), random.Random(0)
    torch.save(
        {name: each if name == "texts" else torch.tensor(each) for name, each in table.items()}, folder / "data.pt"
    )
    rows = [(text, text, f"Kettle {n // 2}", n // 2, draw.randint(1, 5)) for n, text in enumerate(table["texts"])]
    for name in ("reviews.csv", "captions.csv"):
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows([("review", "caption", "title", "product_id", "stars"), *rows])
    chats = ([("user", f"Describe {n}."), ("assistant", text)] for n, text in enumerate(table["texts"][:100]))
    write_lines(folder / "chats.jsonl", ({"messages": [{"role": r, "content": c} for r, c in chat]} for chat in chats))
    notes = (" ".join(f"NOTE_ON={draw.randrange(40)}" for _ in range(20)) for _ in range(200))
    pieces = ({"piece": n // 2, "text": f"PIECE_START TRACK_START INST=0 {each}"} for n, each in enumerate(notes))
    write_lines(folder / "chorales.jsonl", pieces)
    (folder / "job.yaml").write_text(
        "training: {model_name: tunes, num_epochs: 1, batch_size: 64, lr: 1e-3}\n"
        "dataset: {hugging_face_id: someone/tunes}\ntokenizer: {type: whitespace}"
    )
    (folder / "model.yaml").write_text("model: {type: mamba, d_model: 32, n_layers: 1, context_length: 32}")


def write_base_model(project):
    """And its tokenizer in the other formats that the manual converts."""
    settings = "data.source=texts/ tokenizer.vocab_size=600 tokenizer.chat_template=chatml"
    base = shutil.copytree(project.json(f"lmkiln prepare text {settings}")["tokenizer_dir"], project.folder / "base")
    vocab = json.loads((base / "tokenizer.json").read_text("utf-8"))["model"]["vocab"]
    new_model("gpt2", {"n_embd": 32, "n_head": 2, "n_layer": 1}, 600).save_pretrained(base)
    ranks = (b"%s %d\n" % (base64.b64encode(bytes(map(BYTE_CHARACTERS.index, t))), n) for t, n in vocab.items())
    (project.folder / "multilingual.tiktoken").write_bytes(b"".join(ranks))
    with (project.folder / "tokenizer.model").open("wb") as file:
        lines = (line for text in PROSE[:12] for line in text.splitlines())
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=file, vocab_size=300, minloglevel=2
        )
    return {path.name: path.read_bytes() for path in base.iterdir()}


@pytest.fixture(scope="module")
def user(project):
    with hub_stand_in(project.folder / "hub-home") as hub:
        project.environment |= hub.environment
        write_texts(project.folder)
        write_tables(project.folder)
        files = write_base_model(project)
        for name in MODELS:
            hub.add_commit(name, files)
        hub.add_commit("Johnny050407/QCQC", {"coco/data.pt": (project.folder / "data.pt").read_bytes()})
        hub.add_commit("someone/tunes", {"train.jsonl": (project.folder / "chorales.jsonl").read_bytes()}, "dataset")
        yield project


@pytest.mark.parametrize("page", [page for page in IN_ORDER if commands(page) or recipes(page)], ids=lambda p: p.name)
def test_what_a_page_shows_works(user, page):
    user.shell("lmkiln up")
    (user.folder / "recipe.yaml").write_text("name: own\ndata: {source: data/}\ntrain: {steps: 2}")
    for text, values in recipes(page):
        if name := values.get("name"):
            for file in (name, "recipe"):
                (user.folder / f"{file}.yaml").write_text(made_smaller(text))
            assert user.json(f"lmkiln train {name}.yaml train.steps=2")["metrics"]["holdout_loss"] > 0
    for command in commands(page):
        if not NOT_TYPED.search(command):
            done = user.shell(made_smaller(command), check=False)
            said = f"{command}\n{done.stdout}{done.stderr}"
            assert done.returncode == 0, said
            assert not re.search(r"Traceback|\w+Warning|\x1b", said), said
