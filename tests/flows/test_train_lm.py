"""The Python call and the commands, with one real Prefect server and MLflow's database."""

import json
import math
import os
import random
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from itertools import product
from pathlib import Path

import pyarrow.csv
import pytest
import torch
from mlflow import MlflowClient
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import lmkiln
from lmkiln.data.documents import read_documents
from lmkiln.pipeline.graph import corpus_of
from lmkiln.recipe.loading import load_recipe
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.synthetic import synthetic_captions
from lmkiln.tracking.server import tracking_uri

pytestmark = pytest.mark.long
TINY = {"model.config": {"hidden_size": 32}, "train.steps": 30}
DATA_STAGES = ["download", "preprocess", "train-tokenizer", "tokenize"]
MODEL_STAGES = ["train", "evaluate", "register"]
LMKILN = [sys.executable, "-c", "from lmkiln.cli.app import main; main()"]


@pytest.fixture(scope="module", autouse=True)
def home(home_with_server):
    return home_with_server


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "captions.csv"
    pyarrow.csv.write_csv(synthetic_captions().slice(0, 1000), path)
    return TINY | {"data.source": path}


@pytest.fixture(scope="module")
def first(recipe):
    return lmkiln.train("demo", recipe)


def scored_bytes(result):
    return int(re.search(r"on ([\d,]+) held-out bytes", result["verdict"])[1].replace(",", ""))


def having(result, status):
    return [name for name, stage in result["stages"].items() if stage["status"] == status]


def words(overrides):
    return [f"{key}={json.dumps(value, default=str)}" for key, value in overrides.items()]


def test_a_first_run_builds_every_stage_and_reports_it(first):
    assert (having(first, "built"), having(first, "skipped")) == (DATA_STAGES + MODEL_STAGES, ["publish"])
    assert first["data"]["documents"] == 1000
    assert first["promoted"]
    assert set(first["metrics"]) == {
        "preference_accuracy",
        "holdout_loss",
        "holdout_bits_per_byte",
        "base_bits_per_byte",
        "examples_per_second",
        "tokens_per_second",
        "train_seconds",
        "trained_tokens",
        "sources",
        "tasks",
        "base_tasks",
        "champion_tasks",
    }


def test_the_same_bytes_at_another_path_build_nothing_and_import_no_torch(first, recipe, tmp_path):
    moved = recipe | {
        "data.source": shutil.copy(recipe["data.source"], tmp_path / "other.csv"),
        "train.micro_batch_tokens": 64,
    }
    done = subprocess.run(
        [*LMKILN, "train", "demo", *words(moved), "--json"],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
    )
    again = json.loads(done.stdout)
    assert having(again, "cached") == DATA_STAGES + MODEL_STAGES
    assert again | {"stages": None} == first | {"stages": None}
    assert not re.search(r"\| +(torch|datasets)$", done.stderr, re.MULTILINE)
    assert "\x1b" not in done.stderr


def test_a_new_rate_reruns_training_and_what_follows_and_a_worse_model_is_not_promoted(first, recipe):
    slower = recipe | {"train.lr": 1e-4}
    plan = lmkiln.plan("demo", slower)
    assert (having(plan, "cached"), having(plan, "may run")) == (DATA_STAGES, ["evaluate", "register"])
    assert plan["stages"]["train"].pop("expected")["memory_gb"] > 0
    assert plan["stages"]["train"] == {"status": "would run", "reason": "changed: train.lr"}
    result = lmkiln.train("demo", slower)
    assert having(result, "built") == MODEL_STAGES
    assert result["mlflow_run_id"] != first["mlflow_run_id"]
    assert result["metrics"]["holdout_loss"] > first["metrics"]["holdout_loss"]
    assert (result["promoted"], result["outcome"], result["champion_version"]) == (False, "rejected", 1)
    scores = (each["metrics"]["holdout_bits_per_byte"] for each in (result, first))
    assert result["verdict"].startswith("Worse than version 1: {:.4f} bits per byte against {:.4f}".format(*scores))
    assert having(lmkiln.plan("demo", slower), "cached") == DATA_STAGES + MODEL_STAGES


def test_new_sampling_defaults_do_not_train_again(first, recipe):
    result = lmkiln.train("demo", recipe | {"sampling.temperature": 0})
    assert having(result, "built") == ["evaluate", "register"]
    assert (
        len(
            {
                sample["text"]
                for sample in lmkiln.generate(result["model_dir"], "A", dict.fromkeys(["sim", "aes", "iqa"], "low"), 5)
            }
        )
        == 1
    )


def test_a_changed_byte_is_noticed_although_size_and_times_are_as_before(first, recipe, tmp_path):
    path = tmp_path / "captions.csv"
    shutil.copy(recipe["data.source"], path)
    assert having(lmkiln.prepare("demo", recipe | {"data.source": path}), "cached") == DATA_STAGES
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"photo", b"phota", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert having(lmkiln.plan("demo", recipe | {"data.source": path}), "would run") == ["download"]
    assert having(lmkiln.prepare("demo", recipe | {"data.source": path}), "built") == DATA_STAGES
    assert "train" not in having(lmkiln.plan("demo", recipe | {"data.source": path}), "cached")


def test_plain_transformers_gives_the_exported_model_the_reported_score(first, recipe):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(first["model_dir"]),
        AutoTokenizer.from_pretrained(first["model_dir"]),
    )
    shown = subprocess.run(
        [*LMKILN, "inspect", "demo", *words(recipe), "--limit", "0", "--json"], capture_output=True, check=True
    )
    rows = [json.loads(line) for line in shown.stdout.splitlines()]
    trained = {row["text"].partition("Query:")[2] for row in rows if row["split"] == "train"}
    held_out = [row["text"] for row in rows if row["text"].partition("Query:")[2] not in trained]
    nats = tokens = size = 0
    for text in held_out:
        prompt, _, caption = text.partition("Query:")
        ids = torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(tokenizer.encode(prompt + "Query:")), -100)
        nats += model(ids, labels=labels, num_items_in_batch=1).loss.item()
        tokens, size = tokens + (labels >= 0).sum().item(), size + len(caption.encode())
    assert first["metrics"]["holdout_loss"] == pytest.approx(nats / tokens, rel=1e-4)
    assert first["metrics"]["holdout_bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-4)


def test_evaluate_gives_a_runs_own_score_and_lends_the_template_to_a_model_that_has_none(first, recipe, tmp_path):
    expected = pytest.approx(first["metrics"]["holdout_bits_per_byte"], rel=1e-5)
    assert lmkiln.evaluate("demo@1", "demo", recipe)["holdout_bits_per_byte"] == expected
    bare = recipe | {"prompt.template": "Query: {text}", "prompt.conditions": None}
    assert lmkiln.evaluate("demo@1", "demo", bare)["holdout_bits_per_byte"] == expected
    foreign = shutil.copytree(first["model_dir"], tmp_path / "foreign", ignore=shutil.ignore_patterns("lmkiln.json"))
    assert lmkiln.evaluate(foreign, "demo", recipe)["holdout_bits_per_byte"] == expected
    assert lmkiln.evaluate(foreign, "demo", bare)["holdout_bits_per_byte"] > 1.1 * expected.expected


def test_a_warm_start_keeps_tokenizer_and_thresholds_and_is_judged_on_text_that_no_ancestor_saw(recipe, tmp_path):
    def saved(result, name):
        return json.loads(Path(result["model_dir"], name).read_text())

    def held_out(seed):
        documents = corpus_of(load_recipe("demo", grown | {"data.holdout.seed": seed}), with_tokenizer=False)[1]
        return [flag for batch in read_documents(documents) for flag in batch["holdout"].to_pylist()]

    warm = recipe | {"name": "warm", "retrain.start": "champion", "data.holdout.fraction": 0.4}
    parent = lmkiln.retrain("demo", warm | {"data.holdout.seed": 1})
    conditions, tokenizer = saved(parent, "lmkiln.json")["conditions"], saved(parent, "tokenizer.json")
    pyarrow.csv.write_csv(table := synthetic_captions().slice(0, 2000), tmp_path / "grown.csv")
    grown = warm | {"data.source": tmp_path / "grown.csv"}
    child = lmkiln.retrain("demo", grown | {"data.holdout.seed": 2})
    assert (saved(child, "lmkiln.json")["conditions"], saved(child, "tokenizer.json")) == (conditions, tokenizer)
    assert (child["outcome"], child["plan"]["lr"], child["plan"]["config"]) == ("promoted", parent["plan"]["lr"], {})
    assert child["stages"]["train-tokenizer"]["status"] == "cached"

    # This one starts afresh and has the champion's own rule, but the champion has seen what its parent trained on.
    cold = lmkiln.retrain("demo", grown | {"data.holdout.seed": 2, "retrain.start": "base", "train.steps": 5})
    texts = [" " + " ".join(text.split()).removesuffix(".") for text in table["texts"].to_pylist()]
    sides = [*zip(texts, held_out(1)[:1000], strict=False), *zip(texts, held_out(2), strict=True)]
    trained = {text for text, is_held_out in sides if not is_held_out}
    expected = sum(len(text) for text in texts if text not in trained)
    assert (cold["outcome"], scored_bytes(cold), scored_bytes(child)) == ("rejected", expected, expected)

    # Now the champion has seen all of the holdout, so its weights are not taken.
    (tmp_path / "seen.csv").write_text(
        "texts,faiss_sim,aesthetics,IQAs\n" + f"{texts[held_out(2).index(False)]},1,1,1\n"
    )
    rest = table.filter([text != texts[held_out(2).index(False)] for text in texts])
    pyarrow.csv.write_csv(rest, tmp_path / "grown.csv")
    alone = lmkiln.retrain("demo", grown | {"data.holdout": {"source": str(tmp_path / "seen.csv")}, "train.steps": 2})
    assert re.search("cannot be compared with version 2: .* unseen by both. `lmkiln promote warm 4`", alone["verdict"])
    assert (alone["champion_version"], alone["plan"]["config"]) == (2, parent["plan"]["config"])


def test_generating_passes_over_defaults_that_were_meant_for_another_runtime(first, tmp_path):
    folder = shutil.copytree(first["model_dir"], tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": -1, "top_p": 0, "max_new_tokens": 1}')
    samples = lmkiln.generate(folder, count=20, seed=0)
    assert samples == lmkiln.generate(first["model_dir"], count=20, seed=0, max_new_tokens=1)


def test_a_few_pages_of_text_get_a_holdout_and_a_gate_that_scores_nothing_trained_on(tmp_path):
    def write(lines):
        (tmp_path / "pages.txt").write_text("\n".join(lines))

    def sides(fraction):
        views = lmkiln.inspect("text", pages | {"data.holdout.fraction": fraction}, limit=0)
        return {view["text"]: view["split"] for view in views}

    pages = TINY | {"name": "pages", "data.source": tmp_path / "pages.txt", "data.document": "line"}
    write(list(dict.fromkeys(synthetic_captions()["texts"].to_pylist()))[:200])
    usual, wider = sides(0.05), sides(0.2)
    few = [text for text, split_name in usual.items() if split_name == "train"][:40]
    write(few)
    assert lmkiln.prepare("text", pages)["data"]["holdout_tokens"] == 0
    with pytest.raises(KilnError, match="No text fell into the holdout"):
        lmkiln.train("text", pages | {"data.holdout.fraction": 0.05})

    weak, better = (lmkiln.train("text", pages | {"train.steps": steps}) for steps in (1, 30))
    assert (weak["outcome"], better["outcome"]) == ("promoted", "promoted")
    assert scored_bytes(better) == sum(len(text) for text in few if wider[text] == "holdout")
    assert all(any(text.startswith(sample["after"]) for text in few) for sample in better["samples"])
    assert having(lmkiln.plan("text", pages), "cached") == DATA_STAGES + MODEL_STAGES
    score = lmkiln.evaluate("pages@champion", "text", pages)["holdout_bits_per_byte"]
    assert score == pytest.approx(better["metrics"]["holdout_bits_per_byte"])

    # What is left makes the holdout wider still, over text that the champion has trained on.
    write(text for text in few if wider[text] == "train")
    assert "cannot be compared with version 2" in lmkiln.train("text", pages)["verdict"]


def test_a_new_tracking_server_gets_the_whole_history_without_training(first, recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/other.db")
    monkeypatch.chdir(tmp_path)
    result = lmkiln.train("demo", recipe)
    assert having(result, "built") == ["register"]
    assert len(MlflowClient(uri).get_metric_history(result["mlflow_run_id"], "loss")) == 30


def test_a_killed_run_continues_in_the_same_mlflow_run_with_no_doubled_point(first, recipe):
    longer = recipe | {"name": "killed", "train.steps": 600, "train.checkpoint_every": 100, "train.evaluate_every": 150}
    client = MlflowClient(tracking_uri())
    states = []
    for step, how in (("150", signal.SIGTERM), ("450", signal.SIGKILL)):
        with subprocess.Popen([*LMKILN, "train", "demo", *words(longer)], stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if line.startswith(f"Step {step}"))
            process.send_signal(how)
            process.communicate()
        (run,) = client.search_runs([client.get_experiment_by_name("killed").experiment_id])
        states.append(run.info.status)
    assert lmkiln.train("demo", longer)["mlflow_run_id"] == run.info.run_id
    assert [*states, client.get_run(run.info.run_id).info.status] == ["KILLED", "RUNNING", "FINISHED"]
    assert sorted(point.step for point in client.get_metric_history(run.info.run_id, "loss")) == list(range(1, 601))


def test_coco_teaches_the_end_token_with_gpt2s_tokenizer_which_has_no_pad_token(tmp_path):
    GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=32, n_head=2, n_positions=128)).save_pretrained(tmp_path)
    small = {"data.source": "builtin://captions", "train.steps": 80, "train.batch_size": 16, "train.lr": 0.02}
    result = lmkiln.train("coco", small | {"model.pretrained": tmp_path, "tokenizer.source": "openai-community/gpt2"})
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(result["model_dir"]),
        AutoTokenizer.from_pretrained(result["model_dir"]),
    )
    prompt = tokenizer(
        "<|startoftext|>Similarity: high, Aesthetic: low, DeQA Quality: low, Query:", return_tensors="pt"
    )
    assert (tokenizer.pad_token, prompt.input_ids[0, 0]) == (None, 50257)
    written = model.generate(**prompt, do_sample=False)[0, prompt.input_ids.shape[1] :]
    assert written[-1] == tokenizer.eos_token_id == 50256
    assert re.fullmatch(r" A \w+ photo of a( \w+){2,6}", tokenizer.decode(written[:-1]))


def test_plain_text_needs_only_a_name_and_a_source(tmp_path):
    (tmp_path / "captions.txt").write_text("\n".join(synthetic_captions()["texts"].to_pylist()))
    (tmp_path / "plain.yaml").write_text("name: plain\ndata: {source: captions.txt}")
    result = lmkiln.train(tmp_path / "plain.yaml")
    assert result["metrics"]["holdout_bits_per_byte"] < 0.6
    (sample,) = lmkiln.generate("plain@champion", "A sharp", seed=0)
    assert sample["text"].startswith("A sharp photo of a ")


@pytest.mark.parametrize(
    ("model", "conditions", "message"),
    [
        ("demo@champion", {"sim": "huge"}, "low, medium, high"),
        ("demo@champion", {"size": "high"}, "sim, aes, iqa"),
        ("demo@99", {}, "has no version 99. It has champion, latest, .*1"),
        ("nobody@champion", {}, "The registered ones are: .*demo"),
    ],
)
def test_generate_lists_the_right_choices(first, model, conditions, message):
    with pytest.raises(lmkiln.KilnError, match=message):
        lmkiln.generate(model, conditions=conditions)


def test_with_no_server_one_is_started_for_the_run_and_keeps_its_record(project):
    assert having(project.json("lmkiln prepare demo"), "built") == DATA_STAGES
    assert project.processes() == []
    with sqlite3.connect(project.folder / ".lmkiln/prefect/prefect.db") as database:
        assert database.execute("SELECT state_name FROM task_run").fetchall() == [("Completed",)] * 4


def test_the_evaluation_tells_a_condition_that_works_from_one_that_does_not(tmp_path):
    table = synthetic_captions()
    noise = random.Random(1)
    pyarrow.csv.write_csv(
        table.set_column(3, "aesthetics", [[noise.random() for _ in range(len(table))]]), tmp_path / "a.csv"
    )
    conditions = lmkiln.train("demo", {"name": "noisy", "data.source": tmp_path / "a.csv"})["conditions"]
    assert {name: scores["works"] for name, scores in conditions.items()} == {"sim": True, "aes": False, "iqa": True}
    assert conditions["iqa"]["other_levels_loss"] > conditions["iqa"]["true_level_loss"] + 0.1


def test_generate_runs_a_file_of_prompts_over_every_combination_of_levels(first, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("A sharp\r\n\r\nA {plain}\r\n".encode("utf-8-sig"))
    options = ["--prompts", tmp_path / "prompts.txt", "--all-levels", "--condition", "aes=low", "--max-new-tokens", "2"]
    done = subprocess.run(
        [*LMKILN, "generate", first["model_dir"], *options, "--json"], capture_output=True, check=True
    )
    samples, levels = [*map(json.loads, done.stdout.splitlines())], ["low", "medium", "high"]
    asked = [(sample["prompt"], *sample["conditions"].values()) for sample in samples]
    assert asked == list(product(["A sharp", "A {plain}"], levels, ["low"], levels))
    assert all(sample["text"].startswith(sample["prompt"]) and len(sample["text"].split()) <= 4 for sample in samples)


def test_a_seed_repeats_the_samples_and_a_lone_one_can_be_watched_as_it_grows(first):
    def draw(seed, **options):
        return lmkiln.generate(first["model_dir"], seed=seed, temperature=1.5, **options)

    assert draw(1, count=4) == draw(1, count=4) != draw(2, count=4)
    seen = []
    (sample,) = draw(3, watch=seen.append)
    assert len(set(seen)) > 2
    assert seen[-1] == sample["text"]
    with pytest.raises(lmkiln.KilnError, match=r"top_p is 2"):
        draw(1, top_p=2)


def test_chats_train_a_model_that_answers_and_stops_under_plain_transformers(tmp_path):
    animals = {"dog": "woof", "cat": "meow", "cow": "moo"}
    turns = (
        {"system": "Say the sound.", "user": f"{n} {name}", "assistant": sound}
        for n in range(200)
        for name, sound in animals.items()
    )
    rows = ({"messages": [{"role": role, "content": text} for role, text in turn.items()]} for turn in turns)
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    small = {"tokenizer.chat_template": "chatml", "model.depth": 2, "train.steps": 60, "train.batch_size": 16}
    result = lmkiln.train([], {"name": "chat", "data.source": tmp_path / "chats.jsonl", **small})
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(result["model_dir"]),
        AutoTokenizer.from_pretrained(result["model_dir"]),
    )
    chat = [{"role": "user", "content": "7 cow"}]
    assert "Say the sound." in tokenizer.apply_chat_template(chat, tokenize=False)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert (
        tokenizer.decode(model.generate(**prompt, do_sample=False)[0, prompt["input_ids"].shape[1] :])
        == "moo<|im_end|>"
    )
    assert lmkiln.generate("chat@champion", "7 cat", temperature=0)[0]["text"] == "meow"
    assert lmkiln.generate("chat@champion", messages=chat, temperature=0)[0]["message"]["content"] == "moo"
    assert [each["role"] for each in result["samples"][0]["messages"]] == ["system", "user", "assistant"]


def test_auto_tokenizer_gives_our_ids_for_a_model_type_that_has_a_tokenizer_class_of_its_own(recipe):
    folder = lmkiln.train(
        "demo", recipe | {"name": "other", "model.architecture": "qwen2", "tokenizer.kind": "unigram", "train.steps": 2}
    )["model_dir"]
    text = "A sharp photo of 1234 e\u0301"
    assert (
        AutoTokenizer.from_pretrained(folder).encode(text)
        == Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids
    )
