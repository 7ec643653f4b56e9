"""SmolLM2-135M tuned on Shakespeare for the same steps, alone and with news in the mix, and scored on both."""

import os
import tempfile
from pathlib import Path

HELD_OUT_BYTES = 16_000
SETTINGS = {
    "model": {"pretrained": "HuggingFaceTB/SmolLM2-135M", "context_length": 256},
    "train": {"steps": 24, "batch_size": 4, "lr": 5e-4},
    "sampling.max_new_tokens": 4,
}


def part(text, folder):
    folder.mkdir()
    (folder / "train.txt").write_text(text[:-HELD_OUT_BYTES], "utf-8")
    (folder / "holdout.txt").write_text(text[-HELD_OUT_BYTES:], "utf-8")
    return {"source": str(folder / "train.txt"), "holdout": {"source": str(folder / "holdout.txt")}}


def main():
    from harness import argument_parser, print_setting, print_table

    data = argument_parser(__doc__).parse_args().data
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LMKILN_HOME"] = scratch
        import lmkiln
        from lmkiln.pipeline.context import Context
        from lmkiln.pipeline.train_run import train_recipe
        from lmkiln.recipe.loading import load_recipe

        print_setting("torch", "transformers")
        author = part((data / "english/tinyshakespeare.txt").read_text("utf-8"), Path(scratch, "author"))
        general = part(next((data / "multilingual/ntrex").glob("*eng*")).read_text("utf-8"), Path(scratch, "general"))
        mix = {"name": "mixed", "data.mix": {"author": author | {"weight": 3}, "general": general}, **SETTINGS}
        mixed = train_recipe(Context(), load_recipe([], mix))["metrics"]["sources"]
        train_recipe(Context(), load_recipe([], {"name": "alone", "data": author, **SETTINGS}))
        alone = lmkiln.evaluate("alone@1", [], mix)["sources"]
    models = [
        ("The base", mixed, "base"),
        ("Shakespeare alone", alone, "holdout"),
        ("With a quarter general text", mixed, "holdout"),
    ]
    rows = (
        [title, *(f"{parts[name][f'{kind}_bits_per_byte']:.3f}" for name in mixed)] for title, parts, kind in models
    )
    print_table(["Bits per byte", "On Shakespeare", "On general text"], rows)


if __name__ == "__main__":
    main()
