import json
import random
import threading

import pytest
import torch

from lmkiln.pipeline.context import Context
from lmkiln.pipeline.retraining import retrain
from lmkiln.pipeline.train_run import train_recipe
from lmkiln.recipe.loading import load_recipe
from lmkiln.training.distributed import Ranks
from lmkiln.training.job import Events
from lmkiln.training.session import run_job

COLOURS = {"grass": "green", "snow": "white", "coal": "black", "blood": "red"}
TINY = """
tokenizer: {vocab_size: 300, chat_template: chatml}
model: {depth: 2, context_length: 64, config: {hidden_size: 32, num_attention_heads: 2}}
"""
QUICK = "train: {steps: 30, batch_size: 8, precision: fp32, device: cpu}\nsampling: {max_new_tokens: 3}\n"


class Watcher:
    """Runs steps as a flow would, without Prefect."""

    def __init__(self):
        self.events, self.subflows, self.report = [], [], ""

    def run_task(self, name, call, inputs):
        return call()

    def run_subflow(self, kind, label, settings, call):
        self.subflows.append(call())
        return self.subflows[-1]

    def origin_tags(self):
        return {}

    def show_link(self, url):
        pass

    def show_data_report(self, markdown):
        self.report = markdown

    def announce(self, model, outcome, *facts):
        self.events.append((model, outcome))


class Team:
    """A folder of data and recipes."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, content):
        rows = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
        (self.folder / name).write_text(rows)

    def recipe(self, name, text, new=True):
        self.write(f"{name}.yaml", f"name: {name}\n{text}\n{QUICK}{TINY * new}")

    def spec(self, name, overrides=None):
        return load_recipe(self.folder / f"{name}.yaml", overrides)

    def run(self, name, overrides=None, how=train_recipe):
        self.watcher = Watcher()
        return how(Context(self.watcher), self.spec(name, overrides))

    def retrain(self, name, overrides=None):
        return self.run(name, overrides, retrain)

    @staticmethod
    def prose(count, seed=0):
        draw = random.Random(seed)
        people, deeds = ("Ann", "Bob", "Cy", "Dee", "Eli", "Flo"), ("saw", "took", "lost", "found", "drew")

        def sentence():
            thing = draw.choice(list(COLOURS))
            return f"{draw.choice(people)} {draw.choice(deeds)} the {COLOURS[thing]} {thing} at {draw.randrange(24)}."

        return [{"text": " ".join(sentence() for _ in range(3))} for _ in range(count)]

    @staticmethod
    def chats(count):
        asked = [
            (f"{number}: what colour is {thing}?", COLOURS[thing]) for number in range(count // 4) for thing in COLOURS
        ]
        return [
            {"prompt": [{"role": "user", "content": q}], "completion": [{"role": "assistant", "content": a}]}
            for q, a in asked
        ]


@pytest.fixture
def team(tmp_path, monkeypatch):
    # In this process, which spares each run the imports.
    def launch(job, listen):
        return json.loads(json.dumps(run_job(job, Ranks(torch.device("cpu")), Events(None), threading.Event())))

    monkeypatch.setattr("lmkiln.training.stage.launch", launch)
    return Team(tmp_path)
