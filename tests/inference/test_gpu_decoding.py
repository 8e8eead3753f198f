"""The sampler's CUDA path. `--gpu-tests-on-cpu` runs these tests' own logic, with eager kernels and no graphs."""

import threading
from collections import defaultdict

import pytest
import torch

from tests.support import tiny
from zerotune.attention.backends import flash_backends
from zerotune.data.needs import Sampling
from zerotune.episodes.turn import StopRule, TurnRequest
from zerotune.inference.continuous import ContinuousBatch
from zerotune.inference.decoding_check import choose_paged_kernel
from zerotune.inference.paged_model import PagedModel
from zerotune.model.path import ForwardPath
from zerotune.model.wrapper import ModelWithHead

pytestmark = pytest.mark.gpu
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def wrapped(family="llama", dtype=torch.float32, **changes):
    """FlexAttention needs a head size of at least 16."""
    model = tiny.model(family, head_dim=16, **changes).to(DEVICE, dtype)
    backends = (*flash_backends(DEVICE, dtype), "sdpa", "eager")
    own_attention = "eager" if family == "gemma2" else "sdpa"  # SDPA has no soft-capping.
    return ModelWithHead(model, ForwardPath(own_attention, backends), outputs=())


def paged(wrapper, kernel, sampling, vocabulary=None):
    return PagedModel(wrapper.model, wrapper.path.backends, kernel, sampling, vocabulary, uses_graphs=ON_GPU)


class Observed(ContinuousBatch):
    def __init__(self, model):
        super().__init__(model, StopRule([]), cached_tokens=1 << 14, token_budget=1 << 10)
        self.steps_per_read = 3
        self.logits = defaultdict(dict)

    def observe(self, keys, logits):
        self.last = dict(zip(keys, logits.float().clone(), strict=True))

    def complete(self, requests):
        """The completions. `logits` then holds those of each read's last step, by request and by token."""
        for key, request in enumerate(requests):
            self.submit(key, request)
        completions = {}
        while self.has_work:
            completions.update(self.advance())
            lengths = {sequence.key: len(sequence.ids) for sequence, _ in self._running}
            for key, logits in self.last.items():
                length = lengths[key] if key in lengths else len(completions[key].ids)
                self.logits[key][length - 1] = logits
        return [completions[key] for key in range(len(requests))]


def assert_gives_the_models_logits(wrapper, model, tolerance=0.01):
    """Rows cross the end of a page. Twelve become six, so two graphs share their memory."""
    lengths = (3, 2 * model.pool.page_size - 4)
    prompts = [[5 + 7 * place % 300 for place in range(length)] for length in lengths]
    requests = [TurnRequest(prompts[seed % 2], seed, 4 if seed < 6 else 10) for seed in range(12)]
    engine = Observed(model)
    completions = engine.complete(requests)
    with wrapper.own_attention() as own:
        for key, (request, completion) in enumerate(zip(requests, completions, strict=True)):
            ids = torch.tensor([*request.prompt, *completion.ids], device=DEVICE)
            start = len(request.prompt)
            expected = own(input_ids=ids[None], use_cache=False).logits[0, start - 1 : -1].float()
            for index, logits in engine.logits[key].items():
                assert (logits - expected[index]).std() < tolerance * expected[index].std()
            logps = expected.log_softmax(-1).gather(1, ids[start:, None])[:, 0]
            assert completion.logps == pytest.approx(logps.tolist(), abs=4 * tolerance)


@pytest.mark.parametrize("kernel", ["flex", "gather"])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_replayed_graph_gives_the_models_own_logits(family, kernel):
    """Gemma 2 has soft-capping, and a window that leaves pages out."""
    wrapper = wrapped(family)
    model = paged(wrapper, kernel, Sampling(1, 10, top_p=0.9, top_k=50))
    assert_gives_the_models_logits(wrapper, model)
    assert model.uses_graphs == ON_GPU and len(model._graphs) == 2 * ON_GPU


def test_a_wrong_window_fails_that_comparison():
    wrapper = wrapped("gemma2")
    wrapper.model.model.layers[0].self_attn.sliding_window = 2  # The model's own mask follows its config.
    with pytest.raises(AssertionError):
        assert_gives_the_models_logits(wrapper, paged(wrapper, "gather", Sampling(1, 10)))


def test_the_start_up_check_chooses_flex_under_a_graph(capsys):
    has_bf16 = not ON_GPU or torch.cuda.is_bf16_supported(including_emulation=False)
    wrapper = wrapped(dtype=torch.bfloat16 if has_bf16 else torch.float16)
    chosen = choose_paged_kernel(wrapper, lambda *arguments: paged(wrapper, *arguments))
    assert chosen == (("flex", True) if ON_GPU else ("pool", False))
    assert "sampling is slower" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("in_another_thread", [False, True])
def test_only_a_wait_in_the_step_itself_turns_the_graphs_off(in_another_thread):
    """The other thread stands for a tool that uses the GPU."""
    wrapper = wrapped()
    value = torch.ones((), device=DEVICE)
    reads = []

    def read():
        reads.append(value.item())

    def hook(module, inputs):
        reads.clear()
        if in_another_thread:
            thread = threading.Thread(target=read)
            thread.start()
            thread.join()
        else:
            read()
        assert reads == [1]

    wrapper.model.lm_head.register_forward_pre_hook(hook)
    model = paged(wrapper, "gather", Sampling(1, 10))
    assert_gives_the_models_logits(wrapper, model)
    assert model.uses_graphs == (ON_GPU and in_another_thread)
