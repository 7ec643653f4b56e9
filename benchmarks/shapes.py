"""Published models' shapes, with random weights and a tokenizer of their own, so that nothing is downloaded."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

KEYS = (
    "model_type", "vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
    "num_key_value_heads", "head_dim", "tie_word_embeddings",
)  # fmt: skip
SIZES = {
    "tiny": ("qwen3", 4096, 2, 64, 128, 4, 2, 16, True),
    "SmolLM2-135M": ("llama", 49152, 30, 576, 1536, 9, 3, 64, True),
    "Qwen3-0.6B": ("qwen3", 151936, 28, 1024, 3072, 16, 8, 128, True),
    "Llama-3.2-1B": ("llama", 128256, 16, 2048, 8192, 32, 8, 64, True),
    "Qwen3-8B": ("qwen3", 151936, 36, 4096, 12288, 32, 8, 128, False),
}
SHAPES = {name: dict(zip(KEYS, sizes, strict=True)) for name, sizes in SIZES.items()}
SHAPES["GPT-2"] = {"model_type": "gpt2"}
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
DRAWN = 2**22

transformers.logging.disable_progress_bar()


def save_random_model(shape, folder, texts, end=SPECIAL[0]):
    """Gives the bytes of its weights. Its tokenizer learns merges from the texts."""
    config = AutoConfig.for_model(**SHAPES[shape], bos_token_id=0, eos_token_id=SPECIAL.index(end))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    # Drawing billions of values would take longer than the benchmark, so some millions are repeated.
    values = (0.02 * torch.randn(2 * DRAWN, generator=torch.manual_seed(0))).bfloat16()
    for name, weight in model.requires_grad_(False).named_parameters():
        for part in weight.view(-1).split(DRAWN):
            part.copy_(values[torch.randint(DRAWN, ()) :][: len(part)])
        if weight.ndim == 1:
            weight.fill_(0 if name.endswith("bias") else 1)
    model.save_pretrained(folder)
    _tokenizer(texts, min(config.vocab_size, 32768), end).save_pretrained(folder)
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def _tokenizer(texts, size, end):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end, pad_token=SPECIAL[0])
