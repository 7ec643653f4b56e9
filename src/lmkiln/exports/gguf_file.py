"""Writes a transformers model as one GGUF file for llama.cpp, with a Modelfile for Ollama.

One tensor is in memory at a time. Neither torch nor transformers is imported, which would take longer than the work.
"""

import json
import math
import os
from collections import Counter
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors import SafetensorError, safe_open

from lmkiln.data.templates import PromptFormat, load_prompt_format
from lmkiln.exports.gguf_architectures import Change, Network, NotConvertible, network_of
from lmkiln.exports.gguf_vocabulary import Vocabulary, unused_token, vocabulary_of
from lmkiln.exports.modelfile import Template, modelfile, template_of
from lmkiln.models.export import GENERATION_FILE, saved_sampling
from lmkiln.recipe.schema import Sampling
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.progress import progress
from lmkiln.tokenizer.definition import Definition, Json, read_json
from lmkiln.tokenizer.encoder import Encoder

EMBEDDING, HEAD, POSITIONS = "token_embd.weight", "output.weight", "position_embd.weight"
# numpy has no bfloat16, so its bits are read as integers.
STORED_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
VALUE_TYPES = {int: gguf.GGUFValueType.UINT32, float: gguf.GGUFValueType.FLOAT32, str: gguf.GGUFValueType.STRING}
# Older checkpoints hold these, which are computed and not learned.
BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
# A share of a tensor that stays in a core's cache through all steps of its conversion.
CHUNK_VALUES = 2**17
UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0))
# The bits of f16 by those of bfloat16, for each positive number that both hold.
BF16_TO_F16 = (np.arange(0x4780, dtype=np.uint32) << 16).view(np.float32).astype(np.float16).view(np.uint16)


@dataclass(frozen=True)
class Conversion:
    """All but the weights. Making one is the check that a model can be converted."""

    network: Network
    vocabulary: Vocabulary
    template: Template
    definition: Definition
    is_chat: bool
    stop_ids: list[int]

    @classmethod
    def of(cls, config: Json, tokenizer: Path, prompt_format: PromptFormat) -> "Conversion":
        encoder = Encoder(definition := Definition.read(tokenizer))
        vocabulary = vocabulary_of(definition, prompt_format.prompted)
        try:
            network = network_of(config, vocabulary.splitting)
        except KeyError as error:
            raise NotConvertible(f"its config.json does not state {error.args[0]}.") from None
        template = template_of(prompt_format, encoder, vocabulary.opening)
        return cls(network, vocabulary, template, definition, prompt_format.is_chat, prompt_format.stop_ids(encoder))


@dataclass(frozen=True)
class Tensor:
    """Where a weight lies in a safetensors file, and what is done to it."""

    path: Path
    offset: int
    dtype: str
    stored_shape: tuple[int, ...]
    change: Change = np.asarray

    def read(self) -> np.ndarray:
        """Mapped, so its memory goes with it. A matrix keeps its stored type, and is only ever rearranged."""
        stored = np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, self.stored_shape))
        return self.change(stored if stored.ndim > 1 else _as_float32(stored))


def write_gguf(model: Path, tokenizer: Path, file: Path, ollama_file: Path, quantize: str) -> None:
    conversion = Conversion.of(read_json(model / "config.json"), tokenizer, load_prompt_format(tokenizer))
    network, sampling = conversion.network, saved_sampling(model)
    tensors, ends = _tensors(model, network), _end_ids(model, conversion)
    writer = gguf.GGUFWriter(file, network.architecture)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quantize == "f32" else f"MOSTLY_{quantize.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in network.settings.items():
        writer.add_key_value(f"{network.architecture}.{key}", value, VALUE_TYPES[type(value)])
    _add_sampling(writer, sampling)
    _add_tokenizer(writer, conversion, tensors[EMBEDDING].stored_shape[0], ends)
    try:
        _write_tensors(writer, tensors, network.computed, Type[quantize.upper()])
    finally:
        writer.close()
    stops = [conversion.vocabulary.tokens[number] for number in ends]
    ollama_file.write_bytes(modelfile(file.name, conversion.template, stops, sampling, conversion.is_chat).encode())


def _end_ids(model: Path, conversion: Conversion) -> list[int]:
    stated = read_json(model / GENERATION_FILE).get("eos_token_id") if (model / GENERATION_FILE).exists() else []
    special = conversion.definition.special_ids
    others = [number for number in special.values() if number in (stated if isinstance(stated, list) else [stated])]
    return list(dict.fromkeys([*conversion.stop_ids, special[conversion.definition.config["eos_token"]], *others]))


def _add_sampling(writer: gguf.GGUFWriter, sampling: Sampling) -> None:
    writer.add_sampling_temp(sampling.temperature)
    writer.add_sampling_top_k(sampling.top_k)
    writer.add_sampling_top_p(sampling.top_p)
    writer.add_sampling_penalty_repeat(sampling.repetition_penalty)
    # llama.cpp's own default would cut off more tokens.
    writer.add_sampling_min_p(0)


def _add_tokenizer(writer: gguf.GGUFWriter, conversion: Conversion, rows: int, ends: list[int]) -> None:
    """An embedding may have more rows than there are tokens."""
    vocabulary, definition = conversion.vocabulary, conversion.definition
    if rows < len(vocabulary.tokens):
        raise NotConvertible(f"its tokenizer has {len(vocabulary.tokens):,} tokens, but its embedding only {rows:,}.")
    spare, special, config = range(len(vocabulary.tokens), rows), definition.special_ids, definition.config
    writer.add_tokenizer_model("gpt2" if vocabulary.splitting else "llama")
    writer.add_tokenizer_pre(vocabulary.splitting or "default")
    writer.add_token_list([*vocabulary.tokens, *map(unused_token, spare)])
    writer.add_token_types([*vocabulary.types, *(gguf.TokenType.UNUSED for _ in spare)])
    if vocabulary.splitting:
        writer.add_token_merges(vocabulary.merges)
    else:
        writer.add_token_scores([*vocabulary.scores, *(0.0 for _ in spare)])
        writer.add_add_space_prefix(vocabulary.prefixes_space)
    # Left out, each of these would take a number that suits some other model.
    end = special[config["eos_token"]]
    writer.add_bos_token_id(next(iter(definition.frame()[0]), special.get(config.get("bos_token", ""), end)))
    writer.add_eos_token_id(end)
    writer.add_eot_token_id(conversion.stop_ids[0])
    writer.add_eom_token_id(conversion.stop_ids[-1])
    writer.add_array("tokenizer.ggml.eos_token_ids", ends)
    if (unknown := definition.unknown_id) is not None:
        writer.add_unk_token_id(unknown)
    writer.add_add_bos_token(conversion.template.adds_start)
    writer.add_add_eos_token(False)
    if conversion.is_chat:
        writer.add_chat_template(config["chat_template"])


def _tensors(model: Path, network: Network) -> dict[str, Tensor]:
    """By llama.cpp's names."""
    architecture = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}[network.architecture]
    depth = network.settings["block_count"]
    names, tensors = gguf.get_tensor_name_map(architecture, depth), {}
    for stored_name, tensor in _stored_tensors(model).items():
        if stored_name.endswith(BUFFERS):
            continue
        if not (name := names.get_name(stored_name, try_suffixes=(".weight", ".bias"))):
            raise NotConvertible(f"llama.cpp has no place for its weight {stored_name}.")
        change = next((change for end, change in network.changes.items() if name.endswith(end)), np.asarray)
        tensors[name] = replace(tensor, change=change)
    in_layers = Counter(name.split(".")[1] for name in tensors if name.startswith("blk.") and name.endswith(".weight"))
    needed = {EMBEDDING, "output_norm.weight", *([] if network.is_tied else [HEAD])}
    if needed - tensors.keys() or list(in_layers.values()) != [network.layer_weights] * depth:
        raise KilnError(f"{model} lacks some of the weights that its config.json calls for. Restore its files.")
    return ({HEAD: tensors[EMBEDDING]} if network.needs_head else {}) | tensors


def _stored_tensors(model: Path) -> dict[str, Tensor]:
    """safetensors checks each file. Its numpy reader does not know bfloat16, so the header is read here."""
    single, index = model / "model.safetensors", model / "model.safetensors.index.json"
    if not single.exists() and not index.exists():
        raise NotConvertible("its weights are not in safetensors files. Load it, and save it with save_pretrained().")
    tensors = {}
    for name in [single.name] if single.exists() else sorted(set(read_json(index)["weight_map"].values())):
        try:
            with safe_open(model / name, "numpy"), (model / name).open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                start = file.tell()
        except (SafetensorError, OSError) as error:
            raise KilnError(f"{model / name} cannot be read: {error}. Restore it, or download it again.") from None
        header.pop("__metadata__", None)
        for key, each in header.items():
            if each["dtype"] not in STORED_TYPES and not key.endswith(BUFFERS):
                raise NotConvertible(f"its weight {key} is of the type {each['dtype']}, and not of 16 or 32 bits.")
            place = start + each["data_offsets"][0]
            tensors[key] = Tensor(model / name, place, STORED_TYPES.get(each["dtype"], ""), tuple(each["shape"]))
    return tensors


def _write_tensors(
    writer: gguf.GGUFWriter, tensors: dict[str, Tensor], computed: dict[str, np.ndarray], wanted: Type
) -> None:
    """The file lists every tensor before it holds any."""
    types, head = {}, HEAD if HEAD in tensors else EMBEDDING
    for name, tensor in tensors.items():
        # An array without memory behind it gives the shape.
        shape = tensor.change(np.broadcast_to(np.uint8(0), tensor.stored_shape)).shape
        types[name] = kind = _type_of(name, shape, wanted, head)
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
    for name, values in computed.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    weights = {name: math.prod(tensor.stored_shape) for name, tensor in tensors.items()}
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress("Writing GGUF", sum(weights.values()), "weights") as work:
        for name, tensor in tensors.items():
            try:
                writer.write_tensor_data(_encoded(tensor.read(), types[name], pool))
            except FloatingPointError:
                raise NotConvertible(f"{name} has values too large for {wanted.name.lower()}. Use bf16.") from None
            work.advance(weights[name])
    for values in computed.values():
        writer.write_tensor_data(values)


def _type_of(name: str, shape: tuple[int, ...], wanted: Type, head: str) -> Type:
    """Vectors and positions must be f32, and only whole blocks are quantized. At 4 bits the head suffers most."""
    if len(shape) == 1 or name == POSITIONS:
        return Type.F32
    if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return Type.F16
    return Type.Q8_0 if (name, wanted) == (head, Type.Q4_0) else wanted


def _encoded(values: np.ndarray, kind: Type, pool: Executor) -> np.ndarray:
    rows = np.atleast_2d(values)
    if STORED_TYPES.get(kind.name) == rows.dtype.str:
        return np.ascontiguousarray(rows)
    encoded = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    step = max(1, CHUNK_VALUES // rows.shape[1])

    def encode(start: int) -> None:
        with np.errstate(over="raise"):
            encoded[start : start + step] = _quantized(rows[start : start + step], kind).view(np.uint8)

    list(pool.map(encode, range(0, len(rows), step)))
    return encoded


def _quantized(rows: np.ndarray, kind: Type) -> np.ndarray:
    """The bytes of gguf.quantize. The two usual cases are done here, in fewer passes."""
    if kind == Type.F16 and rows.dtype == np.uint16 and (magnitudes := rows & 0x7FFF).max() < len(BF16_TO_F16):
        return np.ascontiguousarray(BF16_TO_F16.take(magnitudes) | (rows & 0x8000))
    values = _as_float32(rows)
    return _q8_0(values).reshape(len(rows), -1) if kind == Type.Q8_0 else gguf.quantize(values, kind)


def _q8_0(values: np.ndarray) -> np.ndarray:
    """Each block is a scale in f16, and its values as whole multiples of that."""
    size = gguf.GGML_QUANT_SIZES[Type.Q8_0][0]
    scales = np.maximum.reduceat(np.abs(values).ravel(), np.arange(0, values.size, size)) / 127
    scaled = values.reshape(-1, size) * np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)[:, None]
    # The cast cuts toward zero, so this rounds halves away from it.
    scaled += ((scaled.view(np.uint32) & 0x8000_0000) | UNDER_HALF.view(np.uint32)).view(np.float32)
    blocks = np.empty(len(scales), [("scale", "<f2"), ("values", "i1", size)])
    blocks["scale"], blocks["values"] = scales, scaled
    return blocks


def _as_float32(stored: np.ndarray) -> np.ndarray:
    if stored.dtype == np.uint16:
        return np.left_shift(stored, 16, dtype=np.uint32, order="C").view(np.float32)
    return np.ascontiguousarray(stored, np.float32)
