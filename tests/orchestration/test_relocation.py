import shutil
from pathlib import Path

from mlflow.tracking._tracking_service import utils

from lmkiln.tracking.client import connection
from lmkiln.tracking.registry import named_version, remove_version, version_folder
from lmkiln.tracking.server import artifact_root


def test_a_copied_home_has_models_and_runs_of_its_own(home, tmp_path, monkeypatch):
    (tmp_path / "files/model").mkdir(parents=True)
    (tmp_path / "files/model/weights").write_text("w")
    with connection() as client:
        experiment = client.create_experiment("news", f"{artifact_root()}/news")
        run_id, model = client.create_run(experiment).info.run_id, client.create_logged_model(experiment)
        client.log_text(run_id, "old", "note.txt")
        client.log_model_artifacts(model.model_id, tmp_path / "files")
        client.create_registered_model("news")
        client.create_model_version("news", model.artifact_location, run_id, {"lmkiln.model_id": model.model_id})
    copy = shutil.copytree(home, tmp_path / "50% o'clock")
    monkeypatch.setenv("LMKILN_HOME", str(copy))
    # As in a new process.
    utils._artifact_repos_cache.clear()
    with connection() as client:
        version = named_version(client, "news", "1")
        assert version_folder(client, version, "model").is_relative_to(copy)
        assert Path(client.download_artifacts(run_id, "note.txt", tmp_path)).read_text() == "old"
        for each in (run_id, client.create_run(experiment).info.run_id):
            client.log_text(each, "new", "later.txt")
        remove_version(client, version)
    held = [[path.name for path in folder.glob("mlflow/artifacts/**/*") if path.is_file()] for folder in (home, copy)]
    assert list(map(sorted, held)) == [["note.txt", "weights"], ["later.txt", "later.txt", "note.txt"]]
