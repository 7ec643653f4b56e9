"""Times reading and tokenizing chats beside TRL's SFTTrainer, and measures the memory at ten times as many."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import chats
import numpy as np
import psutil
from harness import argument_parser, print_setting, print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def with_lmkiln(source: Path) -> dict:
    from lmkiln.data.preprocessing import prepare_documents
    from lmkiln.data.tokenizing import tokenize
    from lmkiln.data.tokens import open_tokens
    from lmkiln.recipe.data import Origin
    from lmkiln.recipe.loading import load_recipe
    from lmkiln.sources.repos import resolve_repo
    from lmkiln.sources.resolving import resolve_source
    from lmkiln.tokenizer.stages import imported_tokenizer

    data = load_recipe([], {"name": "chats", "data.source": source}).data
    tokenizer, started = imported_tokenizer(resolve_repo(MODEL), []), time.perf_counter()
    files = tokenize(prepare_documents(resolve_source(data.part(Origin)), None, data, None), tokenizer, None)
    _report_time(started)
    splits = [open_tokens(files, name) for name in ("train", "holdout")]
    steps = ((tokens, start) for tokens in splits for start in range(0, tokens.stream_length, 10**6))
    return _totals(tokens.stream(start, start + 10**6) for tokens, start in steps)


def with_trl(source: Path) -> dict:
    """On every core, with the mask of the answers, and with no packing or cutting."""
    from datasets import load_dataset
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    # AutoTokenizer would pass over the cut at digits that tokenizer.json asks for.
    tokenizer, scratch = PreTrainedTokenizerFast.from_pretrained(MODEL), os.environ["LMKILN_HOME"]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    options = {"assistant_only_loss": True, "max_length": None, "dataset_num_proc": os.cpu_count()}
    config, started = SFTConfig(scratch, use_cpu=True, report_to=[], **options), time.perf_counter()
    rows = load_dataset("json", data_files=str(source), split="train", cache_dir=scratch)
    prepared = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train_dataset
    _report_time(started)
    return _totals(chunk.flatten().to_numpy() for chunk in prepared.data["input_ids"].chunks)


def _report_time(started: float) -> None:
    print(f"seconds {time.perf_counter() - started}", flush=True)


def _totals(stretches) -> dict:
    """The same for the same ids, in whatever order."""
    counts = sum(np.bincount(ids, minlength=2**16) for ids in stretches)
    return {"tokens": int(counts.sum()), "digest": int(counts @ np.arange(2**16) ** 2)}


def measure(name: str, source: Path) -> dict:
    """In a process of its own, with an empty store. Memory is that of all its processes, until the tokens are there."""
    with TemporaryDirectory() as home, (output := Path(home) / "output").open("w") as file:
        command = [sys.executable, __file__, "--contender", name, "--source", source]
        process, peak = (
            psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT, env=os.environ | {"LMKILN_HOME": home}),
            0,
        )
        while process.poll() is None and "seconds " not in output.read_text():
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(0.2)
        if process.wait():
            sys.exit(output.read_text())
        printed = output.read_text().rpartition("seconds ")[2].splitlines()
        return {"seconds": float(printed[0]), "peak": peak / 1e6, **json.loads(printed[-1])}


def main() -> None:
    contenders = {"lmkiln": with_lmkiln, "TRL": with_trl}
    parser = argument_parser(__doc__)
    parser.set_defaults(rounds=1)
    parser.add_argument("--chats", type=int, default=100_000)
    parser.add_argument("--times", type=int, default=10, help="how many times as many lmkiln then prepares alone")
    parser.add_argument("--contender", choices=contenders, help="run only this one, on --source")
    parser.add_argument("--source", type=Path)
    options = parser.parse_args()
    if options.contender:
        print(json.dumps(contenders[options.contender](options.source)))
        return
    print_setting("trl", "datasets", "transformers")
    with TemporaryDirectory() as folder:
        source = chats.many(options.data, Path(folder) / "chats.jsonl", options.chats)
        rounds = [{name: measure(name, source) for name in contenders} for _ in range(options.rounds)]
        larger = measure("lmkiln", chats.many(options.data, source, options.times * options.chats))
    if len({(run["tokens"], run["digest"]) for run in rounds[0].values()}) > 1:
        sys.exit(f"The ids differ: {rounds[0]}")
    seconds = {name: median(each[name]["seconds"] for each in rounds) for name in contenders}
    rows = [
        [
            name,
            f"{options.chats:,}",
            f"{seconds[name]:.1f}",
            f"{seconds[name] / seconds['lmkiln']:.1f}x",
            f"{run['peak']:,.0f}",
        ]
        for name, run in rounds[0].items()
    ]
    rows.append(
        ["lmkiln", f"{options.times * options.chats:,}", f"{larger['seconds']:.1f}", "", f"{larger['peak']:,.0f}"]
    )
    print_table(["Tool", "Chats", "Seconds", "lmkiln is", "Peak MB"], rows)
    print(f"Both give the same {rounds[0]['TRL']['tokens']:,} tokens.")


if __name__ == "__main__":
    main()
