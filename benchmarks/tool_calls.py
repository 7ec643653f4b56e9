"""Fine-tunes SmolLM2 on Glaive's chats with tools, and scores the calls of other chats, before and after."""

import json
import os
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import argument_parser, print_setting, print_table

ROOT = Path(__file__).resolve().parents[1]
ROLES = {"human": "user", "gpt": "assistant"}


def first_call(row: dict) -> tuple[list[dict], list[dict]] | None:
    """The messages up to and with the first call, and the tools, as transformers takes them."""
    messages = []
    for turn in row["conversations"]:
        if turn["from"] == "function_call":
            call = {"type": "function", "function": json.loads(turn["value"])}
            tools = [{"type": "function", "function": tool} for tool in json.loads(row["tools"])]
            return [*messages, {"role": "assistant", "content": "", "tool_calls": [call]}], tools
        messages.append({"role": ROLES[turn["from"]], "content": turn["value"]})
    return None


def split(rows: list[dict]) -> tuple[list[dict], list[tuple]]:
    """Every fourth chat is kept back, unless one of the others makes the same first call."""
    training = [row for number, row in enumerate(rows) if number % 4]
    seen = [found[0][-1] for found in map(first_call, training) if found]
    return training, [found for found in map(first_call, rows[::4]) if found and found[0][-1] not in seen]


def scores(location: str, tokenizer, calls: list[tuple]) -> list[str]:
    """With plain transformers. A call is right if each of its tokens is the likeliest, so greedy decoding writes it."""
    import torch
    from transformers import AutoModelForCausalLM

    model, nats, right = AutoModelForCausalLM.from_pretrained(location, dtype=torch.bfloat16), [], 0
    for messages, tools in calls:
        prompt = tokenizer.apply_chat_template(messages[:-1], tools, add_generation_prompt=True)["input_ids"]
        # Without the line end after the end token.
        ids = torch.tensor(tokenizer.apply_chat_template(messages, tools)["input_ids"][:-1])
        with torch.no_grad():
            logits = model(ids[None, :-1], logits_to_keep=len(ids) - len(prompt)).logits[0].float()
        nats += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none").tolist()
        right += bool((logits.argmax(-1) == ids[len(prompt) :]).all())
    return [f"{sum(nats) / len(nats):.3f}", f"{right} of {len(calls)} ({right / len(calls):.0%})"]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20, help="of three chats each")
    parser.add_argument("--calls", type=int, help="score only so many")
    options = parser.parse_args()
    training, calls = split(json.loads((options.data / "chats/glaive_toolcall_en_demo.json").read_bytes()))
    print_setting("torch", "transformers")
    with TemporaryDirectory() as folder, chdir(folder):
        os.environ["LMKILN_HOME"] = f"{folder}/home"
        from transformers import AutoTokenizer

        import lmkiln
        from lmkiln.runtime.addresses import free_port, move_mlflow, move_prefect

        shutil.copy(ROOT / "prefect.yaml", folder)
        move_prefect(Path(folder), free_port())
        move_mlflow(free_port())
        (source := Path(folder) / "chats.json").write_text(json.dumps(training))
        settings = {"name": "calls", "data.source": source, "model.pretrained": options.model}
        short = {"train.steps": options.steps, "train.batch_size": 3, "train.lr": 3e-4, "model.context_length": 1024}
        quick = {"data.holdout.fraction": 0.02, "sampling.max_new_tokens": 8}
        tuned = lmkiln.train([], settings | short | quick)["model_dir"]
        # The base's own template has no place for tools, so both models get the prompts of the exported one.
        tokenizer, models = AutoTokenizer.from_pretrained(tuned), {"Before": options.model, "After": tuned}
        rows = [[name, *scores(location, tokenizer, calls[: options.calls])] for name, location in models.items()]
    print_table(["Model", "Loss on the calls' tokens", "Exactly right calls"], rows)


if __name__ == "__main__":
    main()
