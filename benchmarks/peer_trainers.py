"""transformers.Trainer or TRL's SFTTrainer, on the examples of lmkiln's steps, in their order, with its rates."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers

from lmkiln.data.batching import TrainingSet
from lmkiln.data.tokens import TokenFiles, open_tokens
from lmkiln.models.building import fit_vocabulary, load_config
from lmkiln.models.devices import Hardware
from lmkiln.models.frozen import import_bitsandbytes
from lmkiln.store.opening import open_store


class StepTimer(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *arguments, **options):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    on_train_begin = on_step_end


def rows_of_steps(request):
    """Within a step the order changes nothing, so each is sorted by length: that spares the peers padding."""
    data = TrainingSet(
        open_tokens(TokenFiles.of(open_store().find(*request["tokens"])), "train"), request["context_length"]
    )
    for index in range(request["steps"]):
        examples = data.step(index, request["batch_size"], seed=0)
        for number in np.argsort(examples.lengths):
            length = examples.lengths[number]
            targets = examples.targets[number, :length]
            labels = [-100, *np.where(targets < 0, -100, targets).tolist()]
            yield {"input_ids": [*examples.inputs[number, :length].tolist(), int(targets[-1])], "labels": labels}


def padded_to(fixed_width):
    def collate(rows):
        width = fixed_width or max(len(row["labels"]) for row in rows)

        def column(values, filler):
            return torch.tensor([(row + [filler] * width)[:width] for row in values])

        return {
            "input_ids": column([row["input_ids"] for row in rows], 0),
            "labels": column([row["labels"] for row in rows], -100),
            "attention_mask": column([[1] * len(row["labels"]) for row in rows], 0),
        }

    return collate


def arguments_of(request):
    return {
        "output_dir": request["out"],
        "per_device_train_batch_size": request["micro_batch"],
        "gradient_accumulation_steps": request["batch_size"] // request["micro_batch"],
        "max_steps": request["steps"],
        "learning_rate": request["lr"],
        "lr_scheduler_type": request.get("schedule", "constant"),
        "warmup_steps": request.get("warmup", 0),
        "bf16": request["precision"] == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "torch_compile": request.get("compile", False),
        "use_liger_kernel": request.get("liger", False),
        "logging_steps": 1,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def plain_trainer(model, rows, request):
    arguments = transformers.TrainingArguments(**arguments_of(request), remove_unused_columns=False)
    return transformers.Trainer(model, arguments, padded_to(request["pad_to"]), rows)


def sft_trainer(model, rows, request):
    import datasets
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(request["tokenizer"])
    arguments = trl.SFTConfig(**arguments_of(request), **request["sft"])
    return trl.SFTTrainer(model, arguments, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer)


def model_for(request):
    """As in lmkiln, what is trained is kept in fp32, and a frozen base as it came."""
    lora, attention = request.get("lora"), "flash_attention_2" if request.get("flash") else None
    options = {"dtype": "auto" if lora else torch.float32, "attn_implementation": attention}
    config = load_config(Path(request["model"]))
    config.update({name: 0.0 for name in config.to_dict() if name.endswith(("dropout", "pdrop"))})
    model = transformers.AutoModelForCausalLM.from_pretrained(request["model"], config=config, **options)
    fit_vocabulary(model, request["vocab_size"])
    if not lora:
        return model
    import peft

    sizes = {"r": lora["rank"], "lora_alpha": 2 * lora["rank"]}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **sizes))


def main(request):
    import_bitsandbytes()
    model, timer = model_for(request), StepTimer()
    trainer = (sft_trainer if "sft" in request else plain_trainer)(model, list(rows_of_steps(request)), request)
    trainer.add_callback(timer)
    trainer.train()
    if request.get("keep", True):
        model.save_pretrained(request["out"])
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    memory = Hardware(model.device).peak_memory() / 1e9
    print(json.dumps({"step_seconds": np.diff(timer.times).tolist(), "losses": losses, "memory_gb": memory}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
