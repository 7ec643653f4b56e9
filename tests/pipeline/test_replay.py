import logging

import pytest

import lmkiln


@pytest.mark.long
def test_auto_goes_on_while_text_is_only_added_and_starts_again_otherwise(team, caplog):
    caplog.set_level(logging.INFO, "lmkiln")
    rows = team.prose(600)
    team.recipe("nightly", "data: {source: prose.jsonl, holdout: {fraction: 0.15}}\nretrain: {start: auto}")

    def night(kept, **overrides):
        caplog.clear()
        team.write("prose.jsonl", kept)
        summary = team.retrain("nightly", overrides)
        # Whatever the gate makes of so little training, the next night is to go on from this one.
        lmkiln.promote("nightly", summary["model_version"])
        return summary["metrics"]["trained_tokens"]

    whole = night(rows[:400])
    assert night(rows[:420]) < 0.15 * whole and "from the champion, on" in caplog.text
    # Exported again in another order, so no file begins as it did.
    assert night(rows[:440][::-1]) < 0.15 * whole
    assert night(rows[:490]) > 0.9 * whole and "the text has grown by 2" in caplog.text
    assert night(rows[:200] + rows[203:500]) > 0.9 * whole and "text was removed" in caplog.text
    assert (
        night(rows[:200] + rows[203:510], **{"train.seed": 1}) > 0.9 * whole and "recipe is not that of" in caplog.text
    )
