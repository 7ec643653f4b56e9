"""A model that writes text from conditions, with the prompt that it was trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedModel

from lmkiln.corpus.framing import Framing, load_framing
from lmkiln.corpus.tokens import Tokens
from lmkiln.evaluation.generation import continue_prompts
from lmkiln.evaluation.prompts import held_out_prompts, level_combinations
from lmkiln.models.building import context_limit, load_model
from lmkiln.models.devices import choose_device
from lmkiln.models.export import saved_sampling
from lmkiln.recipe.sampling import Sampling
from lmkiln.tokenizer.encoder import Encoder, load_encoder

SAMPLES_PER_COMBINATION = 2
SAMPLES_WITHOUT_CONDITIONS = 8


@dataclass(frozen=True)
class Writer:
    model: PreTrainedModel
    encoder: Encoder
    framing: Framing
    sampling: Sampling

    @classmethod
    def load(cls, folder: Path, device: str = "auto", tokenizer: Path | None = None) -> Self:
        model = load_model(folder).to(choose_device(device))
        return cls(model, load_encoder(tokenizer or folder), load_framing(folder), saved_sampling(folder))

    def write(self, conditions: Sequence[Mapping[str, str]], start: str = "", seed: int = 0) -> list[str]:
        """A text for each set of conditions. Each begins with `start`."""
        prompts = [self.framing.prompt_ids(self.encoder, values, start) for values in conditions]
        continuations = self._continue(prompts, seed)
        if start or not self.framing.template:
            return [start + text for text in continuations]
        # The space after the template's last word came with the text's first token.
        return [text.removeprefix(" ") for text in continuations]

    def showcase(self, holdout: Tokens) -> list[dict[str, Any]]:
        """Samples for every level of every condition, or else from held-out prompts."""
        if self.framing.columns:
            limit = context_limit(self.model.config) or float("inf")
            prompts = [
                prompt for prompt in held_out_prompts(holdout, SAMPLES_WITHOUT_CONDITIONS) if len(prompt) <= limit
            ]
            written = zip(prompts, self._continue(prompts, seed=0), strict=True)
            return [{"conditions": {}, "text": self.encoder.decode(prompt) + text} for prompt, text in written]
        repeats = SAMPLES_PER_COMBINATION if self.framing.levels else SAMPLES_WITHOUT_CONDITIONS
        asked = [values for values in level_combinations(self.framing.levels) for _ in range(repeats)]
        return [{"conditions": values, "text": text} for values, text in zip(asked, self.write(asked), strict=True)]

    def _continue(self, prompts: list[list[int]], seed: int) -> list[str]:
        drawn = continue_prompts(
            self.model, prompts, self.sampling, self.encoder.end_id, context_limit(self.model.config), seed
        )
        return [self._text_after(prompt, ids) for prompt, ids in zip(prompts, drawn, strict=True)]

    def _text_after(self, prompt: list[int], ids: list[int]) -> str:
        # Decoded alone, the new ids could lose the space that they begin with.
        whole = self.encoder.decode(prompt + ids)
        return whole[len(commonprefix([whole, self.encoder.decode(prompt)])) :]  # noqa: RUF071 (not paths)
