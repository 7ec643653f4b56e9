"""A model that writes text from conditions, with the prompt that it was trained on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedModel

from lmkiln.corpus.framing import Framing, load_framing
from lmkiln.corpus.tokens import Tokens
from lmkiln.evaluation.generation import Watcher, continue_prompts
from lmkiln.evaluation.prompts import has_few_beginnings, held_out_prompts, level_combinations
from lmkiln.models.building import context_limit, load_model
from lmkiln.models.devices import choose_device
from lmkiln.models.export import saved_sampling
from lmkiln.recipe.sampling import Sampling
from lmkiln.tokenizer.encoder import Encoder, load_encoder

SAMPLES_PER_COMBINATION = 2
SAMPLES_WITHOUT_CONDITIONS = 8
# How the text begins, and the values of the template.
Request = tuple[str, Mapping[str, str]]


@dataclass(frozen=True)
class Writer:
    model: PreTrainedModel
    encoder: Encoder
    framing: Framing
    sampling: Sampling

    @classmethod
    def load(cls, folder: Path, device: str = "auto", tokenizer: Path | None = None) -> Self:
        model = load_model(folder).to(choose_device(device))
        return cls(model, load_encoder(tokenizer or folder), load_framing(tokenizer or folder), saved_sampling(folder))

    def write(self, asked: Sequence[Request], seed: int = 0, watch: Callable[[str], None] | None = None) -> list[str]:
        """A text for each request. `watch` is shown a lone one as it grows."""
        prompts = [self.framing.prompt_ids(self.encoder, values, start) for start, values in asked]

        def text_of(number: int, ids: list[int]) -> str:
            start, written = asked[number][0], self._text_after(prompts[number], ids)
            if self.framing.is_chat:
                return written
            # The space after the template's last word came with the text's first token.
            return start + written if start or not self.framing.template else written.removeprefix(" ")

        drawn = self._continue(prompts, seed, (lambda ids: watch(text_of(0, ids))) if watch else None)
        return [text_of(number, ids) for number, ids in enumerate(drawn)]

    def showcase(self, holdout: Tokens) -> list[dict[str, Any]]:
        """Samples for every level of every condition, or else from held-out prompts."""
        if self.framing.columns or self.framing.is_chat or has_few_beginnings(holdout):
            limit = context_limit(self.model.config) or float("inf")
            prompts = [ids for ids in held_out_prompts(holdout, SAMPLES_WITHOUT_CONDITIONS) if len(ids) <= limit]
            written = zip(prompts, self._continue(prompts, seed=0), strict=True)
            return [
                {"conditions": {}, "after": self.encoder.decode(prompt), "text": self._text_after(prompt, ids)}
                for prompt, ids in written
            ]
        repeats = SAMPLES_PER_COMBINATION if self.framing.levels else SAMPLES_WITHOUT_CONDITIONS
        asked = [("", values) for values in level_combinations(self.framing.levels) for _ in range(repeats)]
        return [
            {"conditions": values, "text": text} for (_, values), text in zip(asked, self.write(asked), strict=True)
        ]

    def _continue(self, prompts: list[list[int]], seed: int, watch: Watcher | None = None) -> list[list[int]]:
        limit = context_limit(self.model.config)
        return continue_prompts(
            self.model, prompts, self.sampling, self.framing.stop_id(self.encoder), limit, seed, watch
        )

    def _text_after(self, prompt: list[int], ids: list[int]) -> str:
        # Decoded alone, the new ids could lose the space that they begin with.
        whole = self.encoder.decode(prompt + ids)
        return whole[len(commonprefix([whole, self.encoder.decode(prompt)])) :]  # noqa: RUF071 (not paths)
