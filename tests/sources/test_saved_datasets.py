import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict

from lmkiln.runtime.errors import KilnError


@pytest.fixture
def saved(tmp_path):
    splits = {"train": Dataset.from_dict({"text": ["a", "b", "c"]}), "test": Dataset.from_dict({"text": ["t"]})}
    DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    # What `map` leaves beside a loaded data set.
    (tmp_path / "saved" / "train" / "cache-0123.arrow").write_bytes(b"not the data")
    return tmp_path / "saved"


def texts(source):
    return [text for file in source.files for text in pa.ipc.open_stream(file.path).read_all()["text"].to_pylist()]


def test_only_train_is_read_and_the_other_splits_are_named(resolve, saved):
    source = resolve(saved)
    assert texts(source) == ["a", "b", "c"]
    assert source.notes == ["The saved data set: read the split train, and not test."]


def test_another_split_by_setting_or_by_folder(resolve, saved):
    assert texts(resolve(saved, split="test")) == texts(resolve(saved / "test")) == ["t"]


def test_a_wrong_split_lists_the_right_ones(resolve, saved):
    with pytest.raises(KilnError, match="Its splits are train, test"):
        resolve(saved, split="validation")


def test_a_missing_table_is_not_passed_over(resolve, saved):
    next((saved / "train").glob("data-00001*")).unlink()
    with pytest.raises(KilnError, match="lacks train/data-00001"):
        resolve(saved)
