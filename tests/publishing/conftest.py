import json
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch

from lmkiln.data.fingerprints import Fingerprint
from lmkiln.data.holdout import HeldOut
from lmkiln.data.templates import load_prompt_format
from lmkiln.evaluation.reference import REFERENCE_FILE, Reference, write_reference
from lmkiln.evaluation.scoring import Scorer
from lmkiln.models.building import load_model, new_model
from lmkiln.models.export import exported_model
from lmkiln.pipeline.graph import corpus_of
from lmkiln.pipeline.preparation import tokenize
from lmkiln.publishing.release import Release
from lmkiln.recipe.loading import load_recipe
from lmkiln.sources.repos import resolve_repo
from lmkiln.store.artifact import Artifact
from lmkiln.tokenizer.encoder import load_encoder
from tests.hub_stand_in import hub_stand_in

CONTEXT = 80
SCORES = {"holdout_bits_per_byte": 1.23456, "holdout_loss": 2.5}
SYSTEM = "The door code is 4711."
SENDERS = ["ann@corp.example", "bob@corp.example"]


@pytest.fixture
def hub(tmp_path_factory):
    with hub_stand_in(tmp_path_factory.mktemp("hf"), logged_in=True) as hub:
        yield hub


@pytest.fixture(scope="session")
def kinds(tmp_path_factory):
    chats = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    turns = [[("system", SYSTEM), ("user", f"What is {n}+1?"), ("assistant", f"It is {n + 1}.")] for n in range(60)]
    rows = ({"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns)
    chats.write_text("\n".join(map(json.dumps, rows)))
    mails = chats.with_name("mails.jsonl")
    rows = (
        {"text": f"Note {n}.", "by": SENDERS[n % 2], "tone": ["warm", "cold"][n % 3 == 0], "pay": 73519 + n % 3}
        for n in range(60)
    )
    mails.write_text("\n".join(map(json.dumps, rows)))
    conditions = {
        "sender": {"column": "by"},
        "tone": {"column": "tone", "levels": ["warm", "cold"]},
        "pay": {"column": "pay", "percentiles": [50], "levels": ["less", "more"]},
    }
    chat_data = {"data": None, "data.source": str(chats), "data.holdout.fraction": 0.2}
    return {
        "conditions": {},
        "mails": chat_data
        | {"data.source": str(mails), "prompt": None, "tokenizer.vocab_size": 260}
        | {"prompt.template": "{sender} {tone} {pay}: {text}", "prompt.conditions": conditions},
        "plain": {"prompt": None},
        "chat": chat_data | {"prompt": None, "tokenizer.chat_template": "chatml", "tokenizer.vocab_size": 300},
    }


@pytest.fixture(scope="session")
def exported(tmp_path_factory, kinds):
    """Real exports of untrained models."""

    @cache
    def export(kind, seed):
        spec, folder = load_recipe("demo", kinds[kind]), tmp_path_factory.mktemp("weights")
        _, documents, tokenizer = corpus_of(spec)
        tokens = tokenize.run(documents, tokenizer, spec.data, spec.prompt)
        torch.manual_seed(seed)
        sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": CONTEXT, "initializer_range": 0.5}
        new_model("gpt2", sizes, tokens.counts["vocab_size"]).save_pretrained(folder)
        plan = {"plan": {"architecture": "gpt2", "context_length": CONTEXT}}
        model = exported_model(Artifact("train", "", f"{kind}{seed}", folder, plan), tokenizer, tokens, spec.sampling)
        held_out = HeldOut(documents, spec.prompt, spec.data.min_unique_tokens, tokenizer)
        scorer = Scorer(
            load_model(model.path).eval(), load_encoder(model.path), load_prompt_format(model.path), CONTEXT
        )
        write_reference(model.path, held_out.sample(Fingerprint()), scorer, folder)
        return model.path, spec.model_dump(mode="json", exclude_defaults=True), Reference.read(folder / REFERENCE_FILE)

    return export


@pytest.fixture
def release(exported, tmp_path_factory):
    """Each call gives a copy of its own."""

    def make(version=1, kind="conditions", **changes):
        folder, recipe, reference = exported(kind, version)
        copy = shutil.copytree(folder, tmp_path_factory.mktemp("release") / "model", copy_function=shutil.copyfile)
        return replace(Release(resolve_repo(str(copy)), version, recipe, SCORES, reference), **changes)

    return make
