"""llama.cpp as a peer: its server on loopback, with a GGUF file written from the same checkpoint."""

import json
import re
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.engines import CORES, Run, Unavailable, converted
from benchmarks.workloads import Workload

SLOTS, SLOT_LENGTH = 32, 256
CONTROL_CHARACTER = "\u0107"  # the bell, as byte-level BPE writes it: no model says it
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def write_gguf(model: str, bits: int, path: Path) -> None:
    """For the Llama and GPT-2 architectures. Packaged builds of llama.cpp come without its converter."""
    import gguf
    from transformers import AutoModelForCausalLM, AutoTokenizer

    loaded, tokenizer = (
        AutoModelForCausalLM.from_pretrained(model, dtype="float32"),
        AutoTokenizer.from_pretrained(model),
    )
    config, llama = loaded.config, loaded.config.model_type == "llama"
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_feed_forward_length(config.intermediate_size if llama else 4 * config.hidden_size)
    if llama:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    else:
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    # Its `ignore_eos` forbids every token that looks like an end, where the other engines go on past one.
    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    writer.add_token_list([f"special{i}" if re.fullmatch("<.{3,}>", name) else name for i, name in enumerate(tokens)])
    writer.add_token_merges([" ".join(m) for m in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.convert_tokens_to_ids(CONTROL_CHARACTER))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA if llama else gguf.MODEL_ARCH.GPT2, config.num_hidden_layers)
    for name, parameter in loaded.named_parameters():
        weight = parameter.detach()
        if "q_proj" in name or "k_proj" in name:  # it rotates neighbours, where transformers rotates halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if ".c_" in name and weight.ndim == 2:  # Conv1D
            weight = weight.T
        if bits == 16 and weight.ndim == 2 and "wpe" not in name:
            weight = weight.half()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_cpp(model: str, bits: int, program: str) -> Iterator[Run]:
    if not (found := shutil.which(program)):
        raise Unavailable(f"{program} is not on PATH (conda-forge has it, as llama.cpp)")
    try:
        path = converted(model, f"f{bits}.gguf", lambda to: write_gguf(model, bits, to))
    except ImportError:
        raise Unavailable("pip install gguf") from None
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {"--model": path, "--host": "127.0.0.1", "--port": port, "--threads": CORES, "--parallel": SLOTS}
    options |= {"--ctx-size": SLOTS * SLOT_LENGTH, "--cache-ram": 0, "-ctk": f"f{bits}", "-ctv": f"f{bits}"}
    options["--flash-attn"] = "on" if bits == 16 else "off"  # whichever is faster
    command = [found, "--offline", *(str(word) for option in options.items() for word in option)]

    def ask(route: str, body: Any = None) -> Any:
        data = body and json.dumps(body).encode()
        with _direct.open(f"http://127.0.0.1:{port}/{route}", data, timeout=600) as response:
            return json.load(response)

    def complete(request: tuple[list[int], int]) -> list[int]:
        prompt, new = request
        greedy = {"samplers": ["top_k"], "top_k": 1, "ignore_eos": True, "cache_prompt": False, "return_tokens": True}
        return ask("completion", {"prompt": prompt, "n_predict": new, **greedy})["tokens"]

    def run(workload: Workload) -> list[list[int]]:
        with ThreadPoolExecutor(SLOTS) as pool:
            return list(pool.map(complete, workload))

    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + 120
            while server.poll() is None and time.monotonic() < deadline:
                try:
                    ask("health")
                    break
                except OSError:
                    time.sleep(0.2)
            else:
                log.seek(0)
                raise RuntimeError(f"llama-server did not start:\n{log.read()[-2000:].decode(errors='replace')}")
            yield run
        finally:
            server.kill()
