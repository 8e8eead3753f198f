"""Stand-ins on this machine for vLLM 0.36.0 and SGLang 1.0.1, with the fields and errors of their source."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import torch

from tests.support.server_engine import Engine, Job

# What a model's generation config or a server's flags may put in the place of a parameter that is left out.
_DEFAULTS = {"temperature": 0.6, "top_p": 0.8, "top_k": 20}
_NEUTRAL = {"min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class Refusal(Exception):
    def __init__(self, status, message):
        self.status = status
        self.body = {"error": {"message": message}}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _serve(self):
        stand_in = self.server.stand_in
        url = urlsplit(self.path)
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(content or "{}") | dict(parse_qsl(url.query))
        status = 200
        try:
            answer = stand_in.answer(self.command, url.path, body, self.headers.get("Authorization"))
        except ConnectionError:
            return
        except Refusal as refusal:
            status = refusal.status
            answer = refusal.body
        except Exception as error:  # A dropped connection would be retried, and the test would hang.
            status = 422
            answer = repr(error)
        encoded = json.dumps(answer).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(encoded)))
            self.end_headers()
            self.wfile.write(encoded)

    do_GET = do_POST = _serve


class _Listener(ThreadingHTTPServer):
    request_queue_size = 1024


class StandIn:
    """A context manager. A test sets the attributes to change the server's flags, or to make it misbehave."""

    authorization = None
    context_length = 2048
    max_lora_rank = 16
    ignores_updates = False

    def __init__(self, folder, dtype=torch.float32, **attributes):
        self.folder = folder
        self.dtype = dtype
        self.engine = Engine(folder, dtype)
        self.log = []
        """The path and the body of each request."""
        self.jobs = []
        """The requests for tokens, in the order in which they ended."""
        self.before_request = lambda path, body: None
        self.before_token = lambda job: None
        self.tamper = lambda answer: None
        self.is_away = False
        for name, value in attributes.items():
            assert hasattr(self, name), name
            setattr(self, name, value)
        self.listener = _Listener(("127.0.0.1", 0), _Handler)
        self.listener.stand_in = self
        self.url = f"http://127.0.0.1:{self.listener.server_port}"

    def __enter__(self):
        threading.Thread(target=self.listener.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.go_away()
        self.listener.shutdown()
        self.listener.server_close()

    def go_away(self):
        """Drop every connection, also those of running requests. The port stays ours."""
        self.is_away = True
        self.engine.pause(aborts=True, recomputes=False)

    def restart(self):
        """Come back with the starting weights and no adapters."""
        old = self.engine
        self.engine = Engine(self.folder, self.dtype)
        old.pause(aborts=True, recomputes=False)
        old.resume()
        self.is_away = False

    def count(self, path):
        return sum(asked == path for asked, _ in self.log)

    def answer(self, method, path, body, authorization):
        self.before_request(path, body)
        engine = self.engine
        if self.is_away:
            raise ConnectionError
        self.log.append((path, body))
        if self.authorization and authorization != self.authorization:
            raise Refusal(401, f"Unauthorized: {authorization}")
        route = getattr(self, method.lower() + path.replace("/", "_"), None)
        if route is None:
            raise Refusal(404, "Not Found")
        answer = route(engine, body)
        if self.is_away or engine is not self.engine:
            raise ConnectionError
        return answer

    def get_health(self, engine, body):
        return {}

    def get_v1_models(self, engine, body):
        base = {"id": str(self.folder), "root": str(self.folder), "max_model_len": self.context_length}
        cards = [base, *({"id": name, "parent": base["id"]} for name in list(engine.adapters))]
        return {"data": [card | {"owned_by": self.owner} for card in cards]}

    def _run(self, engine, parameters, **fields):
        assert {name: parameters.get(name) for name in _NEUTRAL} == _NEUTRAL
        job = Job(**{name: parameters.get(name, default) for name, default in _DEFAULTS.items()}, **fields)
        if not -(2**63) <= job.seed < 2**63:
            raise Refusal(400, "The seed must be a signed 64-bit integer")
        if max(job.prompt) >= engine.model.config.vocab_size:
            raise Refusal(400, f"Token id {max(job.prompt)} is out of vocabulary")
        if len(job.prompt) + job.max_new_tokens > self.context_length:
            raise Refusal(400, f"This model's maximum context length is {self.context_length} tokens")
        engine.run(job, lambda job: self.before_token(job))
        self.jobs.append(job)
        return job

    def _load_adapter(self, engine, body, reads_rslora, status_of_large_rank):
        config = Path(body["lora_path"]) / "adapter_config.json"
        assert config.is_absolute()
        if not config.exists():
            raise Refusal(404, f"No adapter found for {body['lora_path']}")
        rank = json.loads(config.read_text())["r"]
        if rank > self.max_lora_rank:
            raise Refusal(status_of_large_rank, f"LoRA rank {rank} is greater than max_lora_rank {self.max_lora_rank}.")
        engine.load_adapter(body["lora_name"], body["lora_path"], reads_rslora)
        if self.ignores_updates:
            engine.adapters[body["lora_name"]] = engine.model

    def _load_weights(self, engine, folder):
        if not self.ignores_updates:
            engine.load_weights(folder)


class Vllm(StandIn):
    owner = "vllm"
    sampling_path = "/v1/completions"
    logprobs_mode = "processed_logprobs"
    has_dev_mode = True
    allows_lora_updates = True
    skips_name_validation = False

    def answer(self, method, path, body, authorization):
        of_dev_mode = ("/pause", "/resume", "/collective_rpc", "/weight_info", "/update_weight_version")
        if (path in of_dev_mode and not self.has_dev_mode) or ("lora" in path and not self.allows_lora_updates):
            raise Refusal(404, "Not Found")
        return super().answer(method, path, body, authorization)

    def post_detokenize(self, engine, body):
        return {"prompt": engine.tokenizer.decode(body["tokens"])}

    def post_v1_completions(self, engine, body):
        adapter = body["model"] if body["model"] in engine.adapters else None
        if not adapter and body["model"] != str(self.folder) and not self.skips_name_validation:
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        if len(body["stop"]) > 4:
            raise Refusal(400, "Too many stop strings")
        stop_ids = set(body["stop_token_ids"])
        if not body.get("ignore_eos"):
            stop_ids.add(engine.tokenizer.eos_token_id)
        job = self._run(
            engine,
            body,
            prompt=body["prompt"],
            adapter=adapter,
            seed=body["seed"],
            max_new_tokens=body.get("max_tokens", 16),
            stop_ids=stop_ids,
            stop_strings=body["stop"],
        )
        choice = {"finish_reason": job.finish, "token_ids": None, "logprobs": None, "weight_versions": None}
        if body.get("logprobs") is not None:
            kind = "truncated" if self.logprobs_mode == "processed_logprobs" else "raw"
            choice["logprobs"] = {"token_logprobs": list(job.logps[kind])}
        if body.get("return_token_ids"):
            choice["token_ids"] = list(job.ids)
        if body.get("return_weight_versions"):
            choice["weight_versions"] = job.spans
        answer = {"model": adapter or str(self.folder), "choices": [choice]}
        self.tamper(choice)
        return answer

    def post_v1_load_lora_adapter(self, engine, body):
        if body["lora_name"] in engine.adapters:
            raise Refusal(400, f"The lora adapter '{body['lora_name']}' has already been loaded.")
        self._load_adapter(engine, body, reads_rslora=True, status_of_large_rank=500)

    def post_v1_unload_lora_adapter(self, engine, body):
        if engine.adapters.pop(body["lora_name"], None) is None:
            raise Refusal(404, f"The lora adapter '{body['lora_name']}' cannot be found.")

    def post_pause(self, engine, body):
        clears_cache = body.get("clear_cache", "true") == "true"
        engine.pause(aborts=body.get("mode", "abort") == "abort", recomputes=clears_cache)
        if clears_cache:
            engine.prefixes.clear()

    def post_resume(self, engine, body):
        engine.resume()

    def post_collective_rpc(self, engine, body):
        assert body["method"] == "reload_weights"
        self._load_weights(engine, body["kwargs"]["weights_path"])

    def post_update_weight_version(self, engine, body):
        engine.label = body["new_version"]

    def get_weight_info(self, engine, body):
        return {"weight_version": engine.label}


class Sglang(StandIn):
    owner = "sglang"
    sampling_path = "/generate"
    returns_original_logprob = False

    def post_detokenize(self, engine, body):
        return {"text": engine.tokenizer.decode(body["tokens"], skip_special_tokens=True)}

    def post_generate(self, engine, body):
        parameters = body["sampling_params"]
        adapter = body.get("lora_path")
        if adapter and adapter not in engine.adapters:
            raise Refusal(400, f"Got LoRA adapter that has never been loaded: {adapter}")
        if parameters["top_k"] == 0:
            raise Refusal(400, "top_k must be -1 (disable) or at least 1, got 0.")
        stop_ids = {*parameters["stop_token_ids"], engine.tokenizer.eos_token_id}
        job = self._run(
            engine,
            parameters,
            prompt=body["input_ids"],
            adapter=adapter,
            seed=parameters["sampling_seed"],
            max_new_tokens=parameters.get("max_new_tokens", 128),
            stop_ids=set() if parameters.get("ignore_eos") else stop_ids,
            stop_strings=parameters["stop"],
        )
        meta = {"finish_reason": {"type": job.finish}, "prompt_tokens": len(job.prompt)}
        meta |= {"weight_version": engine.label, "weight_versions": job.spans}
        if body.get("return_logprob"):
            kind = "raw" if self.returns_original_logprob or job.top_k == 1 else "tempered"
            meta["output_token_logprobs"] = [[*pair, None] for pair in zip(job.logps[kind], job.ids, strict=True)]
        answer = {"output_ids": list(job.ids), "meta_info": meta}
        self.tamper(answer)
        return answer

    def post_load_lora_adapter(self, engine, body):
        if body["lora_name"] in engine.adapters:
            raise Refusal(400, f"Failed to load LoRA adapter {body['lora_name']} because it is already loaded")
        self._load_adapter(engine, body, reads_rslora=False, status_of_large_rank=400)

    def post_unload_lora_adapter(self, engine, body):
        if engine.adapters.pop(body["lora_name"], None) is None:
            raise Refusal(400, f"LoRA with name {body['lora_name']} does not exist.")

    def post_pause_generation(self, engine, body):
        mode = body.get("mode", "abort")
        engine.pause(aborts=mode == "abort", recomputes=mode == "retract")

    def post_continue_generation(self, engine, body):
        engine.resume()

    def post_update_weights_from_disk(self, engine, body):
        assert engine.is_paused, "the real server would wait here for all running requests"
        self._load_weights(engine, body["model_path"])
        engine.label = body.get("weight_version") or engine.label
        if body.get("flush_cache", True):
            if any(job.cache is not None for job in engine.running):
                raise Refusal(400, "Weights were updated, but the cache was not flushed")
            engine.prefixes.clear()
        return {"success": True}

    def get_model_info(self, engine, body):
        return {"model_path": str(self.folder), "weight_version": engine.label}
