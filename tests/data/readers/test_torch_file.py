import os
import pickle
import zipfile

import numpy as np
import pytest
import torch

from lmkiln.runtime.errors import KilnError

CONTENT = {
    "texts": ["A cat.", "A dog."],
    "image_ids": [7, np.int64(8)],
    "IQAs": [np.float32(0.5), float("nan")],
    "faiss_sim": torch.tensor([0.25, 2.0]),
    "faiss_img": [np.array(["a.jpg", "b.jpg"])] * 3,
}


@pytest.fixture
def save(tmp_path):
    return lambda content: (torch.save(content, tmp_path / "data.pt"), tmp_path / "data.pt")[1]


def test_lists_tensors_and_numpy_values(read, save):
    result = read(save(CONTENT), columns=["image_ids"], numeric=["IQAs", "faiss_sim"])
    assert result.texts == CONTENT["texts"]
    assert result.columns == {"image_ids": ["7", "8"], "IQAs": [0.5, None], "faiss_sim": [0.25, 2]}


def test_a_file_saved_under_numpy_1(read, save, tmp_path):
    with zipfile.ZipFile(save(CONTENT)) as new, zipfile.ZipFile(tmp_path / "old.pt", "w") as old:
        assert b"numpy._core" in new.read("data/data.pkl")
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    assert read(tmp_path / "old.pt").texts == CONTENT["texts"]


def test_a_list_of_records(read, save):
    assert read(save([{"text": "a", "n": torch.tensor(2)}]), numeric=["n"]).columns == {"n": [2]}


@pytest.mark.parametrize("on_error", ["stop", "skip"])
@pytest.mark.parametrize("wrapping", ["torch", "array", "pickle"])
def test_a_file_that_holds_code_is_refused_and_nothing_runs(read, save, tmp_path, wrapping, on_error):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = save({**CONTENT, "extra": np.array([MakesAFolder()]) if wrapping == "array" else MakesAFolder()})
    if wrapping == "pickle":
        path.write_bytes(pickle.dumps(MakesAFolder(), protocol=2))
    with pytest.raises(KilnError, match=r"refused: it holds code \(\w+\.mkdir\)"):
        read(path, on_error=on_error)
    assert not (tmp_path / "ran").exists()


def test_columns_of_different_lengths_are_refused(read, save):
    with pytest.raises(KilnError, match="texts has 2 rows, but IQAs has 1"):
        read(save({**CONTENT, "IQAs": [1.0]}), numeric=["IQAs"])


@pytest.mark.parametrize("content", [b"", b"plain words", b"PK\x03\x04 cut"])
def test_what_torch_did_not_write_is_explained(read, content):
    with pytest.raises(KilnError, match=r"torch\.save"):
        read("data.pt", content)
