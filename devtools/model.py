"""A small real model, SmolLM2-135M-Instruct, downloaded and turned into a GGUF file without PyTorch."""

import json
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import httpx2
import numpy as np
from huggingface_hub import snapshot_download

from devtools import Unavailable
from devtools.cache import cached

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = ("config.json", "tokenizer.json", "tokenizer_config.json")


def model_file(layers: int | None = None) -> Path:
    """Return the model's file. Cut to a few `layers` it writes nonsense, quickly, from the same tokens."""
    name = f"smollm2-{layers}-layers" if layers else "smollm2"

    def build(folder: Path) -> None:
        print(f"Downloading {MODEL} (270 MB) and converting it, once...", file=sys.stderr)
        folder.mkdir()
        write_gguf(download(), folder / f"{name}.gguf", layers)

    return cached(name, build) / f"{name}.gguf"


def download() -> Path:
    try:
        return Path(snapshot_download(MODEL, allow_patterns=[*SETTINGS, "model.safetensors"]))
    except (OSError, httpx2.HTTPError) as error:
        raise Unavailable(
            f"Could not download {MODEL} ({type(error).__name__}): check that Hugging Face can be reached."
        ) from error


def read_tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a safetensors file's BF16 tensors as float32, which numpy can hold."""
    raw = np.memmap(path, np.uint8, "r")
    (header_size,) = struct.unpack("<Q", bytes(raw[:8]))
    header = json.loads(bytes(raw[8 : 8 + header_size]))
    header.pop("__metadata__", None)
    data = raw[8 + header_size :]
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        bits = np.frombuffer(data[start:end], np.uint16).astype(np.uint32) << 16
        yield name, bits.view(np.float32).reshape(entry["shape"])


def write_gguf(folder: Path, out: Path, layers: int | None) -> None:
    """Write the downloaded model in `folder` as a Q8_0 file."""
    config, tokenizer, chat = (json.loads((folder / name).read_text()) for name in SETTINGS)
    layers = layers or config["num_hidden_layers"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

    writer = gguf.GGUFWriter(out, "llama")
    writer.add_name(MODEL)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(layers)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads["q_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(vocabulary))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    q8 = gguf.GGMLQuantizationType.Q8_0
    for source, tensor in read_tensors(folder / "model.safetensors"):
        name = names.get_name(source, try_suffixes=(".weight",))
        if name is None:  # a layer that was cut
            continue
        if count := heads.get(source.split(".")[-2]):  # llama.cpp interleaves the rotary halves
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor)
        else:
            writer.add_tensor(name, gguf.quants.quantize(tensor, q8), raw_dtype=q8)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
