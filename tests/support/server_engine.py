"""The inside of a stand-in inference server: a real tiny model, adapters, a prefix cache and a pause."""

import copy
import json
import math
import threading
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache


def tensor_names(folder):
    names = set()
    for file in Path(folder).glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            names.update(tensors.keys())
    return names


def truncated(logps, top_k, top_p):
    """The log-probs after top-k and then top-p."""
    if top_k > 0:
        logps = logps.masked_fill(logps < logps.topk(top_k).values[-1], -math.inf).log_softmax(-1)
    if top_p < 1:
        ordered, tokens = logps.exp().sort(descending=True)
        logps = logps.index_fill(0, tokens[ordered.cumsum(0) - ordered >= top_p], -math.inf).log_softmax(-1)
    return logps


@dataclass
class Job:
    """One request, and what has been sampled for it."""

    prompt: list
    adapter: str | None
    seed: int
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int
    stop_ids: set
    stop_strings: list
    ids: list = field(default_factory=list)
    logps: dict = field(default_factory=lambda: {"raw": [], "tempered": [], "truncated": []})
    labels: list = field(default_factory=list)
    """The label of the weights behind each token."""
    cache: DynamicCache | None = None
    finish: str | None = None

    @property
    def spans(self):
        spans = []
        for position, label in enumerate(self.labels):
            if not spans or spans[-1]["version"] != label:
                spans.append({"version": label, "start": position})
            spans[-1]["end"] = position + 1
        return spans


class Engine:
    """All that a restart loses. One token is computed at a time, so requests and updates interleave."""

    def __init__(self, folder, dtype):
        self.folder = folder
        self.dtype = dtype
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.label = "default"
        self.adapters = {}
        self.prefixes = {}
        """Keys and values by adapter and prompt. As in the real servers, new weights do not invalidate them."""
        self.running = []
        self.is_paused = False
        self.turn = threading.Condition()

    def load_adapter(self, name, folder, reads_rslora):
        config = json.loads((Path(folder) / "adapter_config.json").read_text())
        factors = load_file(Path(folder) / "adapter_model.safetensors")
        divisor = math.sqrt(config["r"]) if reads_rslora and config.get("use_rslora") else config["r"]
        with self.turn, torch.no_grad():
            merged = copy.deepcopy(self.model)
            for key, down in factors.items():
                module, found, _ = key.removeprefix("base_model.model.").partition(".lora_A.weight")
                assert found or key.endswith(".lora_B.weight"), key
                if found:
                    assert module.rpartition(".")[2] in config["target_modules"]
                    up = factors[key.replace("lora_A", "lora_B")]
                    merged.get_submodule(module).weight += config["lora_alpha"] / divisor * up.float() @ down.float()
            self.adapters[name] = merged

    def load_weights(self, folder):
        # The servers' loaders know only the names that a model is published with.
        assert tensor_names(folder) == tensor_names(self.folder)
        with self.turn:
            configs = {"config": self.model.config, "generation_config": self.model.generation_config}
            self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=self.dtype, **configs)

    def pause(self, aborts, recomputes):
        with self.turn:
            self.is_paused = True
            for job in self.running:
                if aborts:
                    job.finish = "abort"
                if recomputes:
                    job.cache = None
            self.turn.notify_all()

    def resume(self):
        with self.turn:
            self.is_paused = False
            self.turn.notify_all()

    def _logits(self, job, model):
        tokens = job.prompt + job.ids
        if job.cache is None:
            key = (job.adapter, tuple(tokens))
            if key not in self.prefixes:
                self.prefixes[key] = DynamicCache()
                if len(tokens) > 1:
                    model(torch.tensor([tokens[:-1]]), past_key_values=self.prefixes[key])
            job.cache = copy.deepcopy(self.prefixes[key])
        return model(torch.tensor([tokens[-1:]]), past_key_values=job.cache).logits[0, -1].float()

    @torch.no_grad()
    def _step(self, job, model, generator):
        logits = self._logits(job, model)
        logps = {"raw": logits.log_softmax(-1), "tempered": (logits / job.temperature).log_softmax(-1)}
        logps["truncated"] = truncated(logps["tempered"], job.top_k, job.top_p)
        token = torch.multinomial(logps["truncated"].exp(), 1, generator=generator).item()
        job.ids.append(token)
        job.labels.append(self.label)
        for kind, values in logps.items():
            job.logps[kind].append(values[token].item())
        if token in job.stop_ids or any(string in self.tokenizer.decode(job.ids) for string in job.stop_strings):
            job.finish = "stop"
        elif len(job.ids) == job.max_new_tokens:
            job.finish = "length"

    def run(self, job, before_token):
        generator = torch.Generator().manual_seed(job.seed)
        adapted = self.adapters.get(job.adapter)
        with self.turn:
            self.running.append(job)
        while not job.finish:
            before_token(job)
            with self.turn:
                self.turn.wait_for(lambda: job.finish or not self.is_paused)
                if not job.finish:
                    self._step(job, adapted or self.model, generator)
        with self.turn:
            self.running = [other for other in self.running if other is not job]
