"""Ten nights that each add 3% of text, under `retrain.start: auto`, against training from the base every night.

The text is chapters' worth of books, in a seeded order. Models are scored on further chapters, which no night contains.
Only the last of the ten trainings from the base is run: the others' tokens are in proportion to their text.
"""

import os
import random
import sys
import tempfile
from pathlib import Path

AUTHORS = ("Jane Austen", "Charles Dickens", "Mark Twain")
CHAPTER_BYTES = 14_000
TEST_CHAPTERS = 20
NIGHTS, GROWTH = 10, 1.03


def chapters_of(books, seed):
    chapters = []
    for path in sorted(path for author in AUTHORS for path in (books / author).glob("*.md")):
        chapters.append("")
        for line in path.read_text("utf-8").splitlines(keepends=True):
            chapters[-1] += line
            chapters += [""] * (len(chapters[-1]) >= CHAPTER_BYTES)
    chapters = [each for each in chapters if len(each) >= CHAPTER_BYTES]
    return random.Random(seed).sample(chapters, len(chapters))


def main():
    from harness import argument_parser, print_setting, print_table

    parser = argument_parser(__doc__)
    parser.add_argument("--megabytes", type=float, default=1.4, help="of text before the first night")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chapters = chapters_of(options.data / "books", options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LMKILN_HOME"] = scratch
        import lmkiln
        from lmkiln.pipeline.context import Context
        from lmkiln.pipeline.retraining import retrain
        from lmkiln.recipe.loading import load_recipe

        print_setting("torch")
        texts, test = Path(scratch, "texts"), Path(scratch, "test")
        for folder in (texts, test):
            folder.mkdir()
        for number in range(TEST_CHAPTERS):
            (test / f"{number}.txt").write_text(chapters.pop(), "utf-8")
        recipe = {"name": "replay", "data.source": str(texts), "sampling.max_new_tokens": 8}

        def night(start):
            summary = retrain(Context(), load_recipe([], recipe | {"retrain.start": start}))
            print(summary["outcome"], summary["verdict"], file=sys.stderr)
            return summary

        def score(version):
            return lmkiln.evaluate(f"replay@{version}", [], recipe | {"data.holdout.source": str(test)})[
                "holdout_bits_per_byte"
            ]

        size, sizes, nights = 0, [], []
        for number in range(NIGHTS + 1):
            while size < 1e6 * options.megabytes * GROWTH**number:
                size += (texts / f"{len(chapters)}.txt").write_bytes(chapters.pop().encode())
            sizes.append(size)
            summary = night("auto")
            nights.append(
                (summary["outcome"], summary["metrics"]["trained_tokens"], score(summary["champion_version"]))
            )
        anew = night("base")
        best, last_tokens = score(anew["model_version"]), anew["metrics"]["trained_tokens"]
    rows = (
        [number, f"{size / 1e6:.2f}", f"{tokens:,}", outcome, f"{bits:.4f}"]
        for number, (size, (outcome, tokens, bits)) in enumerate(zip(sizes, nights, strict=True))
    )
    print_table(["Night", "MB", "Tokens trained", "Outcome", "The champion's bits per byte"], rows)
    saving = last_tokens * sum(sizes[1:]) / sizes[-1] / sum(tokens for _, tokens, _ in nights[1:])
    print(
        f"From the base, the last night takes {last_tokens:,} tokens and scores {best:.4f}. The ten nights took "
        f"{saving:.1f}x fewer tokens than ten trainings, and end {nights[-1][2] / best - 1:+.2%} from that score."
    )


if __name__ == "__main__":
    main()
