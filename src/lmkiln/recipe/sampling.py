"""How text is drawn from the model."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lmkiln.recipe.section import Section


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
