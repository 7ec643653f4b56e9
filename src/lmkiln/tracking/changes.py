"""What differs between two runs, from what MLflow holds of them."""

from dataclasses import dataclass

from mlflow.entities import Run

from lmkiln.wording import shortened

CHECKSUM_CHARACTERS = 8
SETTINGS_IN_A_NAME = 3
# Where the data lies and where the model goes say nothing of the model.
NOT_FOR_NAMES = ("data.source", "data.holdout.source", "data.sha256", "data.cluster", "publish.", "retrain.keep")
Differences = dict[str, tuple[str | None, str | None]]


@dataclass(frozen=True)
class Changes:
    recipe: Differences
    data: Differences
    code: Differences

    def in_a_few_words(self) -> str:
        settings = [
            f"{key}={shortened(new or 'default', 24)}"
            for key, (_, new) in self.recipe.items()
            if not key.startswith(NOT_FOR_NAMES)
        ]
        words = ["new data"] * bool(self.data.keys() & {"checksum of data", "checksum of holdout"})
        words += settings[:SETTINGS_IN_A_NAME] + ["…"] * (len(settings) > SETTINGS_IN_A_NAME)
        if words:
            return ", ".join(words)
        if "checksum of pretrained" in self.data:
            return "new base model"
        return "new code" if self.code else "the same recipe"


def changes_between(old: Run, new: Run) -> Changes:
    return Changes(*(_differences(facts(old), facts(new)) for facts in (_recipe, _data, _code)))


def _recipe(run: Run) -> dict[str, str]:
    return {key: value for key, value in sorted(run.data.params.items()) if not key.startswith("plan.")}


def _data(run: Run) -> dict[str, str]:
    checksums = _tags(run, "checksum.", CHECKSUM_CHARACTERS)
    return _tags(run, "data.") | {f"checksum of {name}": value for name, value in checksums.items()}


def _code(run: Run) -> dict[str, str]:
    commit = _tags(run, "mlflow.source.git.", CHECKSUM_CHARACTERS)
    return {f"git {name}": value for name, value in commit.items()} | _tags(run, "version.")


def _tags(run: Run, prefix: str, characters: int | None = None) -> dict[str, str]:
    tags = sorted(run.data.tags.items())
    return {key.removeprefix(prefix): value[:characters] for key, value in tags if key.startswith(prefix)}


def _differences(old: dict[str, str], new: dict[str, str]) -> Differences:
    return {key: (old.get(key), new.get(key)) for key in new | old if old.get(key) != new.get(key)}
