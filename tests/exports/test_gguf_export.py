"""export.gguf in a recipe."""

import json

import pytest

import lmkiln
from lmkiln import KilnError
from lmkiln.pipeline import graph
from lmkiln.pipeline.context import Context
from lmkiln.pipeline.request_keys import recipe_request, request_tag
from lmkiln.recipe.loading import load_recipe
from lmkiln.tracking.client import connection
from lmkiln.tracking.registry import GGUF, champion_of, version_folder
from tests.hub_stand_in import hub_stand_in

SENDERS = ["ann@corp.example", "bob@corp.example"]


def train(overrides):
    spec, context = load_recipe("demo", overrides), Context()
    return graph.train_model(context, spec, graph.prepare(context, spec))


@pytest.mark.parametrize("overrides", [{"tokenizer.kind": "whitespace"}, {"model.architecture": "mamba"}])
def test_plan_refuses_what_the_recipe_alone_shows(overrides):
    with pytest.raises(KilnError, match="cannot be written as GGUF"):
        lmkiln.plan("demo", overrides | {"tokenizer.vocab_size": None, "export.gguf": "f16"})


def test_a_setting_that_does_not_convert_is_refused_before_training(monkeypatch):
    monkeypatch.delattr(graph, "TrackedRun")
    with pytest.raises(KilnError, match="hidden_act is relu"):
        train({"export.gguf": "f16", "model.config.hidden_act": "relu"})


def test_asking_for_gguf_is_no_reason_to_retrain():
    without, asking = load_recipe("demo"), load_recipe("demo", {"export.gguf": "q8_0"})
    inputs = Context().run(graph.download, without)
    assert all(key(without, inputs) == key(asking, inputs) for key in (request_tag, recipe_request))


@pytest.mark.long
def test_the_gguf_is_registered_and_published_without_values_from_the_data(tmp_path):
    rows = ({"text": f"Note number {n} is here.", "by": SENDERS[n % 2]} for n in range(300))
    (tmp_path / "mails.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = {"data": None, "data.source": str(tmp_path / "mails.jsonl"), "data.holdout.fraction": 0.2, "prompt": None}
    recipe |= {"prompt.template": "{sender}: {text}", "prompt.conditions.sender.column": "by"}
    recipe |= {"tokenizer.vocab_size": 260, "publish.repo": "me/model"}
    recipe |= {"train": None, "train.steps": 20, "model.depth": 1}

    def planned(quantize):
        stages = lmkiln.plan("demo", recipe | {"export.gguf": quantize})
        return [stages["stages"][name]["status"] for name in ("register", "export", "publish")]

    def registered():
        with connection() as client:
            return {
                path.name: path.read_bytes()
                for path in version_folder(client, champion_of(client, "demo"), GGUF).iterdir()
            }

    with hub_stand_in(tmp_path / "hf", logged_in=True) as hub:
        train(recipe)
        assert planned("f16") == ["cached", "would run", "may run"]
        train(recipe | {"export.gguf": "f16"})
        assert planned("f16") == ["cached"] * 3
        trained = train(recipe | {"export.gguf": "q8_0"})
        published = hub.files("me/model")
    assert trained.registered.version == 1
    assert registered().keys() == {"Modelfile", "model-q8_0.gguf"}
    assert registered()["model-q8_0.gguf"] == trained.exported.file.read_bytes()
    assert [name for name in published if name.endswith(".gguf")] == ["model-q8_0.gguf"]
    assert SENDERS[0].encode() in registered()["Modelfile"] and b"model-q8_0.gguf" in published["README.md"]
    assert not [name for name in ("Modelfile", "model-q8_0.gguf") if SENDERS[0].encode() in published[name]]
