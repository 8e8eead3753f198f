"""The two passes of a model over a paged KV cache: a prefill, and a decoding step that a CUDA graph can replay."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from zerotune import console
from zerotune.attention.paged import EMPTY_PAGE, DecodingPass, KVPool, PagedKernel, PrefillPass
from zerotune.data.needs import Sampling
from zerotune.episodes.turn import TurnRequest
from zerotune.errors import first_line, is_out_of_memory
from zerotune.inference.drawing import as_int64, counted_noise, draw
from zerotune.inference.pages import IDLE_PAGE
from zerotune.inference.prompt_images import PrefillImages, PromptImages
from zerotune.model.structure.skeleton import body
from zerotune.packing.dense import Span
from zerotune.packing.schedule import call_of
from zerotune.packing.tensors import Movable

PAGE_SIZES = {"cpu": 16, "cuda": 128}
"""FlexAttention's tiles have up to 128 keys, and must not span two pages."""
_GRAPH_ROWS = (8, 32, 64, 128, 192, 256)
"""A batch is filled up to one of these sizes, each of which has its own graph."""
_POOL_OVER_ROW = 5
"""On a CPU, masking the whole pool beats gathering while the pool is at most this many times the longest row."""


class DecodingRow(NamedTuple):
    """One sequence before a decoding step."""

    token: int
    """Its last token, which is not in the cache yet."""
    position: int
    seed: int
    sampled: int
    """How many tokens have been drawn for it."""
    pages: list[int]
    rope_shift: int = 0
    """What the rotary embeddings add to its position."""


_IDLE = DecodingRow(0, 0, 0, 0, [IDLE_PAGE])


@dataclass(frozen=True)
class DecodingState(Movable):
    """The rows of a batch. A step updates these tensors in place, so that the next needs nothing from the host."""

    tokens: Tensor
    positions: Tensor
    rope_shifts: Tensor
    seeds: Tensor
    indices: Tensor
    advances: Tensor
    """1, or 0 for a row that only fills the batch up and so stays in its page."""
    table: Tensor  # [rows, width]

    @classmethod
    def of(cls, rows: Sequence[DecodingRow], count: int, width: int) -> "DecodingState":
        """On the host, with `count` rows of `width` pages."""
        filled = [*rows, *[_IDLE] * (count - len(rows))]
        table = np.full((count, width), EMPTY_PAGE, np.int64)
        for index, row in enumerate(filled):
            table[index, : len(row.pages)] = row.pages
        return cls(
            tokens=torch.tensor([row.token for row in filled]),
            positions=torch.tensor([row.position for row in filled]),
            rope_shifts=torch.tensor([row.rope_shift for row in filled]),
            seeds=torch.tensor([as_int64(row.seed) for row in filled]),
            indices=torch.tensor([row.sampled for row in filled]),
            advances=(torch.arange(count) < len(rows)).long(),
            table=torch.from_numpy(table),
        )

    def copy_from(self, other: "DecodingState") -> None:
        """Take the values of a state of the same shapes."""
        for each in fields(self):
            getattr(self, each.name).copy_(getattr(other, each.name), non_blocking=True)


class StepOutput(NamedTuple):
    """What a decoding step leaves on the device."""

    drawn: Tensor  # [rows, 3], as `Drawn.stacked` has it
    logits: Tensor


@dataclass
class Prefill:
    """The pieces of prompts that one pass computes."""

    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    """For each piece, its places in the pass and the slots of its sequence up to its end."""
    copies: dict[int, int] = field(default_factory=dict)
    """The source of each slot that is copied."""
    keys: int = 0
    images: PrefillImages = field(default_factory=PrefillImages)

    def add(self, ids: Sequence[int], slots: np.ndarray) -> None:
        """Add a piece, whose tokens go to the last of its sequence's `slots`."""
        self.spans.append(Span(np.arange(len(self.ids), len(self.ids) + len(ids)), slots))
        self.ids += ids
        self.positions += range(len(slots) - len(ids), len(slots))
        self.keys += len(slots)

    def add_copies(self, sources: np.ndarray, destinations: np.ndarray) -> None:
        """All copies are made at once, so a copy of a copy is taken from the original."""
        for source, destination in zip(sources.tolist(), destinations.tolist(), strict=True):
            self.copies[destination] = self.copies.get(source, source)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    state: DecodingState
    output: StepOutput


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Graphs share memory only if one stream has captured them, and cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _refusing_synchronization() -> Iterator[None]:
    """Raise an error at the end if this thread has waited for the GPU.

    PyTorch's debug mode holds for the whole process. So it only warns, or it would fail a tool in another thread.
    """
    thread = threading.get_ident()
    show = warnings.showwarning
    waits = []

    def note(message: Warning | str, *details: Any) -> None:
        if "synchronizing CUDA operation" not in str(message):
            show(message, *details)
        elif threading.get_ident() == thread:
            waits.append(message)

    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(earlier)
    if waits:
        raise RuntimeError("its decoding step makes the host wait for the GPU")


@contextlib.contextmanager
def _on_capture_stream(device: torch.device) -> Iterator[None]:
    """It also restores the current stream after a failed capture, which `torch.cuda.graph` does not."""
    stream = _capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream(device).wait_stream(stream)


class PagedModel:
    """A model with its cache. Its weights must stay the same, and at the same addresses, while this lives."""

    def __init__(
        self,
        model: PreTrainedModel,
        backends: Sequence[str],
        kernel: PagedKernel,
        sampling: Sampling,
        vocabulary: int | None = None,
        uses_graphs: bool = False,
        images: PromptImages | None = None,
    ) -> None:
        """The `backends` are for the prefill. No token from `vocabulary` on is sampled."""
        self.model = model
        self.backends = backends
        self.kernel = kernel
        self.sampling = sampling
        self.vocabulary = vocabulary
        self.uses_graphs = uses_graphs
        self.images = images
        self.device = model.get_input_embeddings().weight.device
        self.pool = KVPool(PAGE_SIZES.get(self.device.type, PAGE_SIZES["cuda"]))
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._options: dict[str, object] = {"use_cache": False}
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            self._options["output_router_logits"] = False

    def grow(self, pages: int) -> None:
        """Enlarge the pool. It moves, so the graphs must be captured again."""
        self._graphs.clear()
        self.pool.grow(pages)

    def _on_device(self, values: object) -> Tensor:
        return torch.as_tensor(np.asarray(values, np.int64)).to(self.device, non_blocking=True)

    def rope_positions(self, request: TurnRequest) -> np.ndarray | None:
        """[axes, tokens], for a prompt whose images move the positions."""
        return self.images.rope_positions(request) if self.images else None

    def prefill(self, prefill: Prefill) -> None:
        """Put the pieces' keys and values into the cache. The LM head does not run."""
        copies = self._on_device([list(prefill.copies.values()), list(prefill.copies)])
        if not prefill.ids:
            for layer in range(len(self.pool.layers)):
                self.pool.copy(layer, *copies)
            return
        slots = self._on_device(np.concatenate([span.keys[-len(span.queries) :] for span in prefill.spans]))
        positions = self._on_device([prefill.positions])
        call = call_of(prefill.spans, causal=True).to(self.device)
        packing = PrefillPass(self.pool, positions, slots, call, copies, self.backends)
        ids = self._on_device([prefill.ids])
        inputs = {"position_ids": positions} | self._options
        if self.images:
            inputs |= self.images.inputs(prefill.images, packing)
        body(self.model)(input_ids=ids, packing=packing, **inputs)

    def step(self, state: DecodingState, kernel: PagedKernel, used_pages: int) -> StepOutput:
        """Draw each row's next token, and advance the state. Nothing here waits for the device."""
        size = self.pool.page_size
        positions = state.positions[None].clone()
        pages = state.table.gather(1, state.positions[:, None] // size)[:, 0]
        slots = pages * size + state.positions % size
        packing = DecodingPass(self.pool, positions, slots, state.table, kernel, used_pages)
        rotary = positions + state.rope_shifts if self.images else positions
        outputs = self.model(input_ids=state.tokens[None], position_ids=rotary, packing=packing, **self._options)
        logits = outputs.logits[0]  # [rows, vocab]
        drawn = draw(logits, self.sampling, state.seeds, state.indices, self.vocabulary, counted_noise)
        state.tokens.copy_(drawn.tokens)
        state.positions.add_(state.advances)
        state.indices.add_(1)
        return StepOutput(drawn.stacked(), logits)

    def _captured(self, state: DecodingState) -> _Graph:
        """The graph of a step on this state."""
        if not self._graphs:
            # A synchronization during a capture would leave the stream unusable, so it is looked for beforehand.
            with _refusing_synchronization():
                self.step(state, self.kernel, self.pool.pages)
        # The graphs never run at once, and each one's output is copied straight away, so they share their memory.
        memory = next((other.graph.pool() for other in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        # Other threads use the GPU meanwhile, such as the one that writes a checkpoint.
        with torch.cuda.graph(graph, memory, _capture_stream(self.device), capture_error_mode="thread_local"):
            output = self.step(state, self.kernel, self.pool.pages)
        return _Graph(graph, state, output)

    def _graph(self, count: int, width: int) -> _Graph | None:
        if not self.uses_graphs or (count, width) in self._graphs:
            return self._graphs.get((count, width))
        # The rows are idle, so that no sequence's cache changes.
        state = DecodingState.of([], count, width).to(self.device)
        with _on_capture_stream(self.device):
            # This compiles kernels and allocates their workspaces. An error here is the kernel's, and not the graph's.
            self.step(state, self.kernel, self.pool.pages)
            try:
                self._graphs[count, width] = self._captured(state)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                self.uses_graphs = False
                console.notice(f"sampling is slower, because a CUDA graph cannot hold this model: {first_line(error)}")
        return self._graphs.get((count, width))

    def _stepper(self, rows: Sequence[DecodingRow], used_pages: int) -> Callable[[], StepOutput]:
        count = len(rows)
        width = max(len(row.pages) for row in rows)
        kernel = self.kernel
        if kernel == "pool" and used_pages > _POOL_OVER_ROW * width:
            kernel = "gather"
        if self.device.type == "cuda":  # Each shape costs a capture and a compilation, so the shapes are rounded.
            count = next((size for size in _GRAPH_ROWS if size >= count), count)
            width = self.pool.pages if kernel == "flex" else 1 << (width - 1).bit_length()
        state = DecodingState.of(rows, count, width).to(self.device)
        captured = self._graph(count, width)
        if captured is None:
            return lambda: self.step(state, kernel, used_pages)
        captured.state.copy_from(state)

        def replay() -> StepOutput:
            captured.graph.replay()
            return captured.output

        return replay

    def decode(
        self, rows: Sequence[DecodingRow], steps: int, used_pages: int
    ) -> tuple[list[list[list[float]]], Tensor]:
        """Make several steps, and wait for the device once. Returns [rows][steps][3] values, and the last logits."""
        step = self._stepper(rows, used_pages)
        history = []
        for _ in range(steps):
            output = step()
            history.append(output.drawn[: len(rows)].clone())
        return torch.stack(history, 1).tolist(), output.logits[: len(rows)]
