from datasets import Dataset, DatasetDict

from lmkiln.pipeline.preparation import download
from lmkiln.recipe.schema import Recipe
from tests.hub_stand_in import hub_stand_in


def run(data, **sections):
    spec = Recipe(name="test", data=data, **sections)
    return download.run(spec)


def test_a_model_and_its_tokenizer_are_one_commit_and_nothing_of_them_is_downloaded_yet(tmp_path):
    (tmp_path / "a.txt").write_text("words")
    with hub_stand_in(tmp_path / "hf") as hub:
        commit = hub.add_commit("me/model", {"config.json": "{}"})
        first, second = (run({"source": str(tmp_path / "a.txt")}, model={"pretrained": "me/model"}) for _ in range(2))
    assert first.model.commit == first.tokenizer.commit == commit
    assert (first.cached, second.cached, hub.downloads()) == (False, True, [])


def test_the_holdout_may_be_another_split_of_the_source(tmp_path):
    DatasetDict({name: Dataset.from_dict({"text": [name]}) for name in ("train", "test")}).save_to_disk(tmp_path)
    inputs = run({"source": str(tmp_path), "holdout": {"source": str(tmp_path), "split": "test"}})
    assert [source.files[0].path.parent.name for source in (inputs.data, inputs.holdout)] == ["train", "test"]
    assert inputs.tokenizer is None
