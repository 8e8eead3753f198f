"""Continuous batching: a sequence joins the batch when there is room, and leaves it with its last token."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from zerotune.episodes.turn import Completion, StopRule, TurnRequest
from zerotune.inference.paged_model import DecodingRow, PagedModel, Prefill
from zerotune.inference.pages import RESERVED_PAGES, Chain, PageTree

MOST_ROWS = 256
"""In one batch. Each has a row of logits."""
_STEPS_PER_READ = {"cpu": 1, "cuda": 16}
"""A GPU makes this many steps before the host looks at their tokens. A row that has ended meanwhile only idles."""
LARGEST_PREFILL = 32768
"""Training may need a larger token budget for a long prompt, but a prefill can take that prompt in pieces."""
_KEYS_PER_TOKEN = 8
"""A prefill copies one layer's keys for each of its pieces, up to this many times its token budget."""


@dataclass(order=True)
class _Sequence:
    key: int
    """Lower keys go first, so an episode that has begun goes on before a new one begins."""
    request: TurnRequest = field(compare=False)
    ids: list[int] = field(default_factory=list, compare=False)
    logps: list[float] = field(default_factory=list, compare=False)
    entropy: float = field(default=0.0, compare=False)
    rope_shift: int = field(default=0, compare=False)
    """With mRoPE, an image takes fewer positions than it has tokens."""

    @property
    def remaining(self) -> int:
        return self.request.max_new_tokens - len(self.ids)

    @property
    def last_token(self) -> int:
        return (self.ids or self.request.prompt)[-1]


class ContinuousBatch:
    """Samples turns with a paged cache, in one process."""

    def __init__(self, model: PagedModel, stops: StopRule, cached_tokens: int, token_budget: int) -> None:
        """The cache grows to `cached_tokens` at most, and a prefill has up to `token_budget` tokens."""
        self.model = model
        self.stops = stops
        self.token_budget = min(token_budget, LARGEST_PREFILL)
        self.tree = PageTree(model.pool.page_size)
        self.most_pages = self.tree.pages_for(cached_tokens)
        self.steps_per_read = _STEPS_PER_READ[model.device.type]
        self.prefilled_tokens = 0
        self._waiting: list[_Sequence] = []
        self._running: list[tuple[_Sequence, Chain]] = []
        self._prefill = Prefill()
        self._borrowers: list[Chain] = []
        self._has_new_requests = False

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, key: int, request: TurnRequest) -> None:
        """Ask for a completion. `advance` will return it under this key."""
        heapq.heappush(self._waiting, _Sequence(key, request))
        self._has_new_requests = True

    def observe(self, keys: Sequence[int], logits: Tensor) -> None:
        """It is given the logits of the last step before each read."""

    def _fit_pool(self) -> None:
        """Make the pool large enough for a full batch at its greatest length, as far as the memory allows."""
        tree = self.tree
        running = [sequence for sequence, _ in self._running]
        requests = [sequence.request for sequence in (*running, *heapq.nsmallest(MOST_ROWS, self._waiting))]
        requests = requests[:MOST_ROWS]
        prompts = {id(request.prompt): len(request.prompt) for request in requests}  # A group has one prompt object.
        wanted = sum(map(tree.pages_for, prompts.values()))
        wanted += sum(tree.pages_for(request.max_new_tokens) + 1 for request in requests)
        if self.model.device.type == "cuda":  # Kernels are compiled for each size of the pool.
            wanted = 1 << (wanted - 1).bit_length()
        longest = max(len(each.request.prompt) + each.request.max_new_tokens for each in self._waiting)
        # One sequence must always fit, together with the page that it copies from.
        least = tree.pages_for(longest) + 1
        size = max(min(wanted, self.most_pages), least) + RESERVED_PAGES
        # Later turns count their shared prefixes several times, so only a large shortage is worth a copy of the pool.
        if size >= 2 * tree.size or least + RESERVED_PAGES > tree.size:
            tree.grow(size)
            self.model.grow(size)

    def _run_prefill(self) -> None:
        if self._prefill.ids or self._prefill.copies:
            self.model.prefill(self._prefill)
        self.prefilled_tokens += len(self._prefill.ids)
        self._prefill = Prefill()
        while self._borrowers:
            self.tree.return_donor(self._borrowers.pop())

    def _queue_prefill(self, sequence: _Sequence, chain: Chain, keys: list[int]) -> None:
        """A piece may attend to one that is queued before it, because a layer stores all keys before it attends."""
        tree = self.tree
        if chain.donor:
            start = chain.length
            end = start + chain.borrowed
            self._prefill.add_copies(tree.slots([chain.donor], 0, chain.borrowed), tree.slots(chain.pages, start, end))
            tree.record(chain, keys[start:end])
            self._borrowers.append(chain)
        request = sequence.request
        tokens = [*request.prompt, *sequence.ids]
        rope_positions = self.model.rope_positions(request._replace(prompt=tokens))
        if rope_positions is not None:
            sequence.rope_shift = int(rope_positions[0, -1]) - (len(tokens) - 1)
        while chain.length < len(keys):
            room = self.token_budget - len(self._prefill.ids)
            if room <= 0 or self._prefill.keys > _KEYS_PER_TOKEN * self.token_budget:
                self._run_prefill()
                continue
            start = chain.length
            end = min(start + room, len(keys))
            # An image's tokens may see its later ones, so a piece goes on to the image's end.
            end = max([end, *(span.end for span in request.images if span.start < end)])
            tree.record(chain, keys[start:end])
            self._prefill.images.add(request, range(start, end), rope_positions)
            self._prefill.add(tokens[start:end], tree.slots(chain.pages, 0, end))

    def _admit(self) -> None:
        if self._has_new_requests:
            self._fit_pool()
            self._has_new_requests = False
        while self._waiting and len(self._running) < MOST_ROWS:
            sequence = self._waiting[0]
            # The last token is left to the first decoding step, which gives the logits after it.
            keys = [*sequence.request.keys, *sequence.ids][:-1]
            chain = self.tree.open(keys)
            # A page stays spare for each running sequence, or the newcomer would soon be put back.
            if not self.tree.reserve(chain, len(keys) + 1, spare=len(self._running)):
                self.tree.close(chain)
                break
            self._queue_prefill(sequence, chain, keys)
            self._running.append((heapq.heappop(self._waiting), chain))
        self._run_prefill()

    def _reserve(self, steps: int) -> None:
        """Give each row room for the steps. If there is none, the newest wait, and later compute what was evicted."""
        index = 0
        while index < len(self._running):
            _, chain = self._running[index]
            if self.tree.reserve(chain, chain.length + steps):
                index += 1
                continue
            newest, its_chain = self._running.pop()
            self.tree.close(its_chain)
            heapq.heappush(self._waiting, newest)

    def _extend(self, sequence: _Sequence, chain: Chain, drawn: list[list[float]]) -> Completion | None:
        """Append a row's new tokens up to its end. Returns its completion if it has ended."""
        for token, logp, entropy in drawn:
            self.tree.record(chain, [sequence.last_token])
            sequence.ids.append(int(token))
            sequence.logps.append(logp)
            sequence.entropy += entropy
            has_ended = self.stops.has_ended(sequence.ids)
            if has_ended or not sequence.remaining:
                return Completion(sequence.ids, sequence.logps, sequence.entropy, is_truncated=not has_ended)
        return None

    def advance(self) -> list[tuple[int, Completion]]:
        """Let waiting sequences in, and decode for a few steps. Returns the completions that have ended."""
        if not self.has_work:
            return []
        self._admit()
        # No row may pass its limit, beyond which a model with learned positions has no embedding.
        steps = min(self.steps_per_read, *(sequence.remaining for sequence, _ in self._running))
        self._reserve(steps)
        rows = []
        for sequence, chain in self._running:
            pages = [page.number for page in chain.pages]
            row = DecodingRow(sequence.last_token, chain.length, sequence.request.seed, len(sequence.ids), pages)
            rows.append(row._replace(rope_shift=sequence.rope_shift))
        drawn, logits = self.model.decode(rows, steps, self.tree.used)
        self.observe([sequence.key for sequence, _ in self._running], logits)

        ended = []
        still_running = []
        for (sequence, chain), of_row in zip(self._running, drawn, strict=True):
            completion = self._extend(sequence, chain, of_row)
            if completion:
                self.tree.close(chain)
                ended.append((sequence.key, completion))
            else:
                still_running.append((sequence, chain))
        self._running = still_running
        return ended
