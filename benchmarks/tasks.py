"""Multiple-choice tasks on SmolLM2-135M: lmkiln against lm-eval, on the same questions. Loading the model counts."""

import json
import os
import tempfile
import time
from itertools import islice
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M"
ANSWERED = {"prompt": "{query}\nAnswer:", "choices": "choices", "answer": "gold"}
IN_HARNESS = {"doc_to_text": "{{query}}\nAnswer:", "doc_to_choice": "choices", "doc_to_target": "gold"}
TASKS = {
    "ARC-Easy": ("arc_easy.jsonl", ANSWERED, IN_HARNESS),
    "PIQA": ("piqa.jsonl", ANSWERED, IN_HARNESS),
    "BLiMP": (
        "blimp/*.jsonl",
        {"choices": ["sentence_good", "sentence_bad"], "answer": 0},
        {"doc_to_text": "", "doc_to_choice": "{{[sentence_good, sentence_bad]}}", "doc_to_target": 0},
    ),
}


def with_lmkiln(path, settings):
    from lmkiln.evaluation.scored_model import ScoredModel
    from lmkiln.evaluation.tasks import choice
    from lmkiln.models.files import fetch_model, tokenizer_folder
    from lmkiln.recipe.evaluation import TaskSettings
    from lmkiln.sources.repos import resolve_repo

    repo, task = resolve_repo(MODEL), TaskSettings(kind="choice", source=str(path), **settings)
    model = ScoredModel(fetch_model(repo), tokenizer_folder(repo), None, None)
    return choice.score(model, choice.prepare(task), task, "cpu")


def with_lm_eval(path, settings, dtype):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    files = {"data_files": {"test": str(path)}, "cache_dir": str(path.parent)}
    task = {"task": "t", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test", **settings}
    task |= {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    tuned = {"batch_size": 16, "bootstrap_iters": 0, "task_manager": TaskManager(include_defaults=False)}
    found = simple_evaluate("hf", {"pretrained": MODEL, "dtype": dtype}, [task], device="cpu", **tuned)
    return found["results"]["t"]["acc,none"]


def main():
    from harness import alternate, argument_parser, print_setting, print_table

    parser = argument_parser(__doc__)
    parser.add_argument("--questions", type=int, default=100, help="of each task")
    options, table = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LMKILN_HOME"] = scratch
        print_setting("torch", "lm_eval")
        for number, (name, (pattern, ours, theirs)) in enumerate(TASKS.items()):
            files = sorted((options.data / "tasks").glob(pattern))
            lines = [line for file in files for line in islice(file.open(), options.questions // len(files))]
            path, few = Path(scratch, f"{number}.jsonl"), Path(scratch, "few.jsonl")
            path.write_text("".join(json.dumps(json.loads(line)) + "\n" for line in lines))
            if not number:
                # Imports and the tokenizer's conversion are paid once.
                few.write_text("".join(lines[:2]))
                with_lmkiln(few, ours), with_lm_eval(few, theirs, "float32")
            scores = {}

            def timed(key, call, *arguments, scores=scores):
                def measure():
                    started = time.perf_counter()
                    scores[key] = call(*arguments)
                    return time.perf_counter() - started

                return measure

            contenders = {dtype: timed(dtype, with_lm_eval, path, theirs, dtype) for dtype in ("float32", "bfloat16")}
            seconds = alternate({"lmkiln": timed("lmkiln", with_lmkiln, path, ours), **contenders}, options.rounds)
            cells = [f"{scores[key]:.1%} in {each:.1f} s" for key, each in seconds.items()]
            table.append(
                [name, len(lines), *cells, *(f"{seconds[key] / seconds['lmkiln']:.1f}x" for key in contenders)]
            )
    print_table(
        ["Task", "Questions", "lmkiln", "lm-eval, fp32", "lm-eval, bf16", "Against fp32", "Against bf16"], table
    )


if __name__ == "__main__":
    main()
