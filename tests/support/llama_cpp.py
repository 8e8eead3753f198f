"""llama.cpp's real server, on a tiny model that is written as GGUF here."""

import contextlib
import json
import os
import subprocess
import time

import httpx2
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.ranks import free_port

PROGRAM = os.environ.get("LLAMA_SERVER")


def _with_interleaved_pairs(weight, heads):
    """transformers rotates the two halves of a head against each other, and llama.cpp rotates adjacent values."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _add_tokenizer(writer, tokenizer, vocabulary):
    import gguf

    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for token in tokenizer.added_tokens_decoder:
        kinds[token] = gguf.TokenType.CONTROL
    padding = range(len(tokens), vocabulary)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + [f"[padding {token}]" for token in padding])
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * len(padding))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)


def write_gguf(folder, file):
    """A Llama model in fp32. llama.cpp's own converter accepts only the tokenizers of published models."""
    import gguf

    model = AutoModelForCausalLM.from_pretrained(folder).float()
    config = model.config
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, AutoTokenizer.from_pretrained(folder), config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if "q_proj" in name or "k_proj" in name:
            weight = _with_interleaved_pairs(weight, len(weight) // config.head_dim)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@contextlib.contextmanager
def serving(file):
    """The URL of a server that has loaded the file."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    line = [PROGRAM, "--model", file, "--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--offline"]
    log = file.with_suffix(".log")
    with log.open("w") as output, subprocess.Popen(line, stdout=output, stderr=output) as server:
        try:
            while True:
                assert server.poll() is None, log.read_text()
                with contextlib.suppress(httpx2.TransportError):
                    if httpx2.get(f"{url}/health", trust_env=False).is_success:
                        break
                time.sleep(0.1)
            yield url
        finally:
            server.kill()
