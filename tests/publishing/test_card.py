import re
from dataclasses import replace
from urllib.parse import urljoin

import httpx
import pytest
from huggingface_hub import ModelCard
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import lmkiln
from lmkiln.data.templates import PromptFormat, load_prompt_format
from lmkiln.publishing.card import HIDDEN, model_card
from lmkiln.publishing.upload import upload
from lmkiln.recipe.loading import load_recipe
from lmkiln.recipe.schema import Publishing
from lmkiln.recipe.yaml_text import parse_yaml
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import resolve_repo
from lmkiln.tokenizer.encoder import load_encoder
from tests.publishing.conftest import SENDERS, SYSTEM

REPO = "me/model"


def card_of(release, **stated):
    return ModelCard(model_card(release, release.model.place, REPO, Publishing(**stated)).decode())


def blocks(card):
    return {token.info: token.content for token in MarkdownIt().parse(card.text) if token.type == "fence"}


def followed_links(hub, card):
    """What each gives. The stand-in has no pages, so it is asked for the file or the repo that a page shows."""
    links = [*re.findall('href="(.*?)"', MarkdownIt().render(card.text)), card.data.license_link]
    found = {}
    for link in filter(None, links):
        path = urljoin(f"{hub.url}/{REPO}/blob/main/", link).removeprefix(hub.url)
        route = path.replace("/blob/", "/resolve/") if "/blob/" in path else f"/api/models{path}"
        assert route.startswith("/")
        reply = httpx.get(hub.url + route, headers={"Authorization": f"Bearer {hub.token}"}, trust_env=False)
        found[path] = reply.raise_for_status().content
    return found


def recipe_with(overrides):
    return load_recipe("demo", overrides).model_dump(mode="json", exclude_defaults=True)


@pytest.mark.parametrize(
    ("kind", "values", "text"),
    [
        ("conditions", dict.fromkeys(["sim", "aes", "iqa"], "high"), ""),
        ("plain", {}, ""),
        ("chat", {}, "Hello!"),
    ],
)
def test_the_links_lead_to_the_files_and_the_example_runs_on_the_prompt_of_training(hub, release, kind, values, text):
    model = release(kind=kind)
    upload(model, REPO, Publishing())
    card, ran = ModelCard(hub.files(REPO)["README.md"].decode()), {}
    exec(blocks(card)["python"], ran)
    assert followed_links(hub, card) == {f"/{REPO}/blob/main/lmkiln.json": hub.files(REPO)["lmkiln.json"]}
    folder = model.model.place
    assert ran["inputs"].input_ids[0].tolist() == load_prompt_format(folder).prompt_ids(
        load_encoder(folder), values, text
    )
    assert ran["output"].shape[1] > ran["length"]
    assert "4711" not in card.content


def test_a_fine_tunes_card_leads_to_its_base_its_licence_and_its_adapter(hub, release):
    header = "---\nlicense: other\nlicense_name: own\nlicense_link: OUR TERMS\n---\n"
    commit = hub.add_commit("they/base", {"README.md": header, "OUR TERMS": "Be kind."})
    model = release(recipe=recipe_with({"model": None, "tokenizer": None, "model.pretrained": "they/base"}))
    (model.model.place / "adapter").mkdir()
    (model.model.place / "adapter/adapter_model.safetensors").write_bytes(b"adapter")
    upload(replace(model, model=resolve_repo(str(model.model.place))), REPO, Publishing())
    found = followed_links(hub, ModelCard(hub.files(REPO)["README.md"].decode()))
    assert found[f"/they/base/blob/{commit}/OUR%20TERMS"] == b"Be kind." and "/they/base" in found
    assert found[f"/{REPO}/blob/main/adapter/adapter_model.safetensors"] == b"adapter"


def test_a_folders_licence_file_is_sent_and_its_other_links_are_named(hub, release, caplog):
    folder = release().model.place
    links = "[data](train.jsonl) <img src='./a%20plot.png'> [ok](config.json) [ok](notes/) [ok](#top) [ok](/they/base)"
    card = f"---\nlicense: other\nlicense_link: ./TERMS\n---\n{links}"
    for name, text in {"README.md": card, "TERMS": "Be kind.", "train.jsonl": "private"}.items():
        (folder / name).write_text(text)
    hub.add_commit(REPO, {"notes/a.md": ""})
    lmkiln.publish(folder, REPO, private=False)
    assert hub.files(REPO)["TERMS"] == b"Be kind." and "train.jsonl" not in hub.files(REPO)
    assert "The card links to a plot.png, train.jsonl, which" in caplog.text


@pytest.mark.parametrize("is_registered", [True, False])
def test_nothing_that_was_found_in_the_data_is_published(hub, release, kinds, is_registered):
    model = release(kind="mails") if is_registered else release(kind="mails", recipe={})
    upload(model, REPO, Publishing())
    sent, folder = b"".join(hub.files(REPO).values()), str(model.model.place)
    assert b"corp.example" not in sent and b"73520" not in hub.files(REPO)["lmkiln.json"]
    assert (b"warm" in hub.files(REPO)["README.md"]) == is_registered
    exec(blocks(ModelCard(hub.files(REPO)["README.md"].decode()))["python"], {})

    assert lmkiln.generate(folder, max_new_tokens=1)[0]["conditions"]["sender"] in SENDERS
    with pytest.raises(KilnError, match="needs --condition sender=TEXT"):
        lmkiln.generate(REPO)
    values = {"sender": SENDERS[0], "tone": "warm", "pay": "more"}
    ours, theirs = (lmkiln.generate(each, "", values, seed=1, max_new_tokens=8) for each in (folder, REPO))
    assert ours == theirs
    ours, theirs = (lmkiln.evaluate(each, "demo", kinds["mails"])["holdout_loss"] for each in (folder, REPO))
    assert ours == theirs
    with pytest.raises(KilnError, match="published without the thresholds of pay"):
        lmkiln.evaluate(REPO, "demo", kinds["mails"] | {"prompt.conditions.pay.percentiles": [40]})


def test_only_the_template_has_a_shared_system_message_and_the_card_shows_a_chat_of_its_own(hub, release):
    model = release(kind="chat")
    upload(replace(model, reference=replace(model.reference, greeting="``` Hi")), REPO, Publishing())
    assert [name for name, data in hub.files(REPO).items() if SYSTEM.encode() in data] == ["tokenizer_config.json"]
    assert blocks(ModelCard(hub.files(REPO)["README.md"].decode()))["text"].strip() == "User: Hello!\nAssistant: ``` Hi"
    ours, theirs = (lmkiln.generate(each, "Hi", seed=1, max_new_tokens=8) for each in (model.model.place, REPO))
    assert ours == theirs
    assert lmkiln.generate(REPO, "Hi", {"system": "Sum."}, max_new_tokens=1)[0]["conditions"] == {"system": "Sum."}


def test_the_metadata_names_the_base_its_licence_the_data_and_the_scores(hub, release):
    base = "\ufeff---\r\nlicense: other\r\nlicense_name: own-terms\r\nlicense_link: TERMS\r\n---\r\n"
    commit = hub.add_commit("they/base", {"README.md": base})
    tuned = {"model": None, "tokenizer": None, "model.pretrained": "they/base"}
    model = release(recipe=recipe_with(tuned | {"data.source": ["hf://datasets/they/set@v1/*.txt", "notes.txt"]}))
    data = card_of(model, languages=["no", "en"], tags="captions", datasets="they/more").data
    assert (data.base_model, data.datasets, data.language) == ("they/base", ["they/set", "they/more"], ["no", "en"])
    assert (data.license, data.license_name, data.tags) == ("other", "own-terms", ["captions", "lmkiln"])
    assert data.license_link.endswith(f"/they/base/blob/{commit}/TERMS")
    assert {each.metric_type: each.metric_value for each in data.eval_results} == pytest.approx(model.scores, abs=1e-4)
    own = card_of(model, license="mit").data
    assert (own.license, own.license_name) == ("mit", None)
    hub.add_commit("they/base", {"README.md": "No header."})
    assert card_of(model).data.license is None and card_of(release()).data.license is None


def test_the_recipe_is_shown_without_paths_hosts_or_secrets(release, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up_secret")
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\n")
    sources = ["/secret/a.txt", "s3://secret/b", "https://me:secret@secret.invalid/secret?secret=1", "zip://a::/secret"]
    data = {"data.source": sources, "data.holdout.source": "~/secret", "data.clean": ["ftfy", "/secret/own.py:clean"]}
    local = {"model": None, "tokenizer": None, "model.pretrained": str(tmp_path), "tokenizer.source": "/secret"}
    recipe = recipe_with(data | local | {"train.checkpoint_every": 7, "publish.repo": "me/secret"})
    card = card_of(release(recipe=recipe), description="Made with hf_made_up_secret.")
    assert "secret" not in card.content and str(tmp_path) not in card.content
    assert (card.data.base_model, card.data.license) == (None, "mit")
    shown = parse_yaml(blocks(card)["yaml"], "the card")
    assert shown["data"]["clean"] == ["ftfy", HIDDEN]
    assert (shown["prompt"], shown["train"]) == (recipe["prompt"], {"steps": 200, "batch_size": 32})


@settings(max_examples=25)
@given(st.lists(st.sampled_from(["```", "````", "\n", '"', "\\", "---", "é", "<b>", "/", "a", "\u2028"]), min_size=1))
def test_any_wording_of_a_template_stays_text(release, pieces):
    model, wording = release(recipe={}), "".join(pieces)
    PromptFormat(wording + "{text}").save(model.model.place)
    shown, ran = blocks(card_of(model)), {}
    exec(re.search("^prompt = .*", shown["python"], re.MULTILINE)[0], ran)
    assert (ran["prompt"], shown["text"]) == (wording, wording + "{text}\n")
