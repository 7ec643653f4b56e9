"""The recipe as a whole, with its small sections: sampling, the gate, retraining and publishing."""

import re
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from lmkiln.recipe.data import Origin, Preparation, Reading
from lmkiln.recipe.evaluation import Evaluate, Gate, Name
from lmkiln.recipe.model import Model, Tokenizer
from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.section import Section
from lmkiln.recipe.training import Training
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.redaction import redacted

# The Hub's rule for either half of a repo's name.
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
REPO_NAME = re.compile(rf"(?!.*(?:--|\.\.|\.git$)){_NAME}/{_NAME}", re.ASCII)
GgufType = Literal["f32", "f16", "bf16", "q8_0", "q4_0"]


class Publishing(Section):
    repo: str | None = None
    """The Hub repo, as OWNER/NAME, that holds the champion after every run. By default nothing is published."""
    private: bool = True
    """Whether a new repo is private. If true, nothing is sent to a public one."""
    license: str | None = None
    """The Hub's name of the model's licence, such as apache-2.0. By default the base model's, else none."""
    languages: list[str] = Field(default_factory=list)
    """The codes of the text's languages, such as en."""
    datasets: list[str] = Field(default_factory=list)
    """Hub data sets to credit, besides those that data.source names."""
    tags: list[str] = Field(default_factory=list)
    """Tags for the model's page."""
    description: str | None = Field(default=None, max_length=3000)
    """Markdown for the top of the model's card."""

    @property
    def metadata(self) -> dict[str, Any]:
        """What is stated, under the keys of a card's header."""
        stated = {"license": self.license, "language": self.languages, "datasets": self.datasets, "tags": self.tags}
        return {key: value for key, value in stated.items() if value}

    @field_validator("languages", "datasets", "tags", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _allow_one(cls, values: object) -> object:
        return [values] if isinstance(values, str) else values

    @field_validator("description")
    @classmethod
    def _holds_no_secret(cls, description: str | None) -> str | None:
        return description and redacted(description)

    @field_validator("repo")
    @classmethod
    def _names_a_repo(cls, repo: str | None) -> str | None:
        if repo is not None and not REPO_NAME.fullmatch(repo):
            raise ValueError("name a Hub repo as OWNER/NAME, in letters, digits, and single dots and dashes.")
        return repo


class Export(Section):
    gguf: GgufType | None = None
    """Also write the model for llama.cpp and Ollama, in this type. It is registered and published beside the model."""


class Retention(Section):
    keep_champions: NonNegativeInt | None = None
    """How many past champions keep their weights, beside the present one. By default all."""
    keep_rejected: NonNegativeInt = 5
    """How many of the latest rejected models keep their weights. Older runs keep their scores."""


class Retraining(Retention):
    start: Literal["base", "champion", "auto"] = "base"
    """Train anew, go on from the champion's weights on all the text, or with auto on the new text where it can."""


class Sampling(Section):
    temperature: NonNegativeFloat = 0.7
    """0 always takes the likeliest token."""
    top_k: NonNegativeInt = 50
    """Draw from this many of the likeliest tokens; 0 means all."""
    top_p: float = Field(0.9, gt=0, le=1)
    """Draw from the likeliest tokens that together have this probability."""
    repetition_penalty: PositiveFloat = 1.0
    """Over 1, tokens that the sample has already used are less likely."""
    no_repeat_ngram_size: NonNegativeInt = 0
    """Never repeat a run of this many tokens; 0 allows any."""
    max_new_tokens: PositiveInt = 64
    """Where a sample is cut if the model has not ended it."""


class PartSettings(Origin, Reading, Preparation):
    weight: PositiveFloat = 1.0
    """Its share of the trained tokens, against the other parts' weights. A part also takes any other key of data."""


class Data(Origin, Reading, Preparation):
    source: str | list[str] = Field(default="", min_length=1)
    """A file, folder, glob or URL, or a list of them."""
    mix: dict[Name, PartSettings] = Field(default_factory=dict, exclude_if=lambda parts: not parts)
    """In place of source: several parts by name. The other keys of data are the defaults of every part."""

    @model_validator(mode="after")
    def _has_a_source_or_parts(self) -> Self:
        if self.source and self.mix:
            raise ValueError("Give source or mix, but not both. A part's source is data.mix.NAME.source.")
        if not self.source and not self.mix:
            raise PydanticCustomError("missing", "needs a source")
        for name in self.mix:
            try:
                self.of_part(name)
            except ValidationError as error:
                raise ValueError(f"with its defaults, the part {name} is wrong. {error.errors()[0]['msg']}") from None
        return self

    def of_part(self, name: str) -> "Data":
        shared = self.model_dump(exclude_unset=True, exclude={"mix"})
        part = self.mix[name]
        # A dump leaves out an empty list of filters, which here sets the shared ones aside.
        own: dict[str, Any] = {"filters": []} if "filters" in part.model_fields_set else {}
        own |= part.model_dump(exclude_unset=True, exclude={"weight"})
        holdout = shared.get("holdout", {}) | own.get("holdout", {})
        return Data.model_validate(shared | own | {"holdout": holdout})


class Recipe(Section):
    name: str = Field(pattern=r"^\w[\w.-]{0,99}$")
    """The MLflow experiment and registered model: letters, digits, dots, dashes and underscores."""
    data: Data
    """The text, and how it is read, cleaned and split."""
    prompt: Prompt | None = None
    """The template around each text. Absent for plain text."""
    tokenizer: Tokenizer = Field(default_factory=Tokenizer)
    """By default a pretrained model's own, else a trained BPE."""
    model: Model = Field(default_factory=Model)
    """A pretrained model, or the shape of a new one."""
    train: Training = Field(default_factory=Training)
    """The horizon, the optimizer and the devices."""
    sampling: Sampling = Field(default_factory=Sampling)
    """How the run's samples are drawn, and the exported model's defaults."""
    evaluate: Evaluate = Field(default_factory=Evaluate)
    """Tests of your own, beside the held-out score."""
    gate: Gate = Field(default_factory=Gate)
    """When a new model replaces the champion."""
    retrain: Retraining = Field(default_factory=Retraining)
    """What retraining starts from, and what it keeps."""
    export: Export = Field(default_factory=Export)
    """Further formats that each registered model is written in."""
    publish: Publishing = Field(default_factory=Publishing)
    """Where the champion is published, if anywhere."""

    @model_validator(mode="after")
    def _tokenizer_suits_the_model(self) -> Self:
        self.tokenizer.check_against(self.model)
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        self.gate.check_against(self.evaluate)
        if self.prompt and self.data.mix:
            raise ValueError("a prompt cannot be used with data.mix. Turn that part's rows into chats with its map.")
        return self

    @property
    def parts(self) -> dict[str, "Recipe"]:
        """Each part of the data as a recipe of its own. One source is a mix of one part, whose name is empty."""
        return {name: self.model_copy(update={"data": self.data.of_part(name)}) for name in self.data.mix} or {"": self}

    @property
    def shares(self) -> dict[str, float]:
        total = sum(part.weight for part in self.data.mix.values())
        return {name: part.weight / total for name, part in self.data.mix.items()} or {"": 1.0}


def check_retraining(spec: Recipe) -> None:
    if spec.train.hosts > 1:
        raise KilnError("Retraining runs on one worker, so train.hosts must be 1. Use train.processes for its GPUs.")
