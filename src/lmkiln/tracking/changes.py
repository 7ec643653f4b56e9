"""What differs between two runs, from what MLflow holds of them."""

from dataclasses import dataclass

from mlflow.entities import Run

from lmkiln.tracking.notes import shortened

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
        words = ["new data"] * bool(self.data.keys() & {"checksum.data", "checksum.holdout"})
        words += settings[:SETTINGS_IN_A_NAME] + ["…"] * (len(settings) > SETTINGS_IN_A_NAME)
        return ", ".join(words) or (
            "new base model" if "checksum.pretrained" in self.data else "new code" if self.code else "the same recipe"
        )


def changes_between(old: Run, new: Run) -> Changes:
    return Changes(*(_differences(facts(old), facts(new)) for facts in (_recipe, _data, _code)))


def _recipe(run: Run) -> dict[str, str]:
    return {key: value for key, value in run.data.params.items() if not key.startswith("plan.")}


def _data(run: Run) -> dict[str, str]:
    return _tags(run, "data.") | _tags(run, "checksum.", CHECKSUM_CHARACTERS)


def _code(run: Run) -> dict[str, str]:
    commit = _tags(run, "mlflow.source.git.", CHECKSUM_CHARACTERS)
    return _tags(run, "version.") | {key.removeprefix("mlflow.source."): value for key, value in commit.items()}


def _tags(run: Run, prefix: str, characters: int | None = None) -> dict[str, str]:
    return {key: value[:characters] for key, value in run.data.tags.items() if key.startswith(prefix)}


def _differences(old: dict[str, str], new: dict[str, str]) -> Differences:
    return {key: (old.get(key), new.get(key)) for key in sorted(old | new) if old.get(key) != new.get(key)}
