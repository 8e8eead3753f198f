"""Which tokens each page of the KV cache holds. The pages form a prefix tree, so sequences share what they begin with.

A sequence that ends leaves its pages in the tree until their room is needed. So an episode finds its history again
after a tool has answered, as far as its next prompt still begins with that history.
"""

from __future__ import annotations

import heapq
import math
import os
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from zerotune.attention.paged import EMPTY_PAGE

IDLE_PAGE = EMPTY_PAGE + 1
"""The rows that only fill a batch up write to it."""
RESERVED_PAGES = IDLE_PAGE + 1


@dataclass(eq=False)
class Page:
    """A page that is in the tree. Only a full one has children with tokens, or more than one sequence."""

    number: int
    parent: Page | None
    tokens: list[int] = field(default_factory=list)
    children: list[Page] = field(default_factory=list)
    users: int = 0


@dataclass
class Chain:
    """The pages of one sequence."""

    pages: list[Page]
    length: int
    """How many of its tokens they hold."""
    donor: Page | None = None
    """If the sequence forks from another within a page, that page. Its first `borrowed` tokens are to be copied."""
    borrowed: int = 0


class PageTree:
    """Hands out the pages of a pool."""

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.size = RESERVED_PAGES
        self.used = RESERVED_PAGES
        """No page from this number on has ever been handed out."""
        self._root = Page(-1, None, users=1)
        self._free: list[int] = []
        self._unused_leaves: OrderedDict[Page, None] = OrderedDict()
        """The first is the next to be evicted."""
        self._in_use = 0

    @property
    def available(self) -> int:
        """The pages that are free, or that only hold what an ended sequence has left."""
        return self.size - RESERVED_PAGES - self._in_use

    def grow(self, size: int) -> None:
        """The pool now has this many pages."""
        self._free += range(self.size, size)  # They are all higher than the others, so the list stays a heap.
        self.size = size

    def pages_for(self, tokens: int) -> int:
        """The pages that so many tokens fill."""
        return math.ceil(tokens / self.page_size)

    def _hold(self, page: Page) -> None:
        if not page.users:
            self._in_use += 1
            self._unused_leaves.pop(page, None)
        page.users += 1

    def _remove(self, page: Page) -> None:
        parent = page.parent
        assert parent is not None
        parent.children.remove(page)
        heapq.heappush(self._free, page.number)
        if not parent.users and not parent.children:
            # It has been unused for at least as long as its child.
            self._unused_leaves[parent] = None
            self._unused_leaves.move_to_end(parent, last=False)

    def _drop(self, page: Page) -> None:
        page.users -= 1
        if page.users:
            return
        self._in_use -= 1
        if not page.tokens:
            self._remove(page)
        elif not page.children:
            self._unused_leaves[page] = None

    def _deepest(self, tokens: Sequence[int]) -> tuple[Page, int]:
        """The page in which the longest cached prefix of the tokens ends, and the length of that prefix."""
        best = (self._root, 0)
        # Sequences that have sampled the same tokens have equal pages, so several paths may match.
        frontier = [self._root]
        for start in range(0, len(tokens), self.page_size):
            piece = list(tokens[start : start + self.page_size])
            children = [child for page in frontier for child in page.children if child.tokens[:1] == piece[:1]]
            frontier = []
            for child in children:
                common = len(os.path.commonprefix([child.tokens, piece]))
                if start + common > best[1]:
                    best = (child, start + common)
                if common == self.page_size:
                    frontier.append(child)
            if not frontier:
                break
        return best

    def open(self, tokens: Sequence[int]) -> Chain:
        """A chain with as many of the tokens as are cached in pages that it can use. See also `Chain.donor`."""
        last, length = self._deepest(tokens)
        pages = []
        page = last
        while page.parent:
            self._hold(page)
            pages.append(page)
            page = page.parent
        pages.reverse()
        in_last = length % self.page_size
        may_continue_it = last.users == 1 and len(last.tokens) == in_last
        if not in_last or may_continue_it:
            return Chain(pages, length)
        return Chain(pages[:-1], length - in_last, donor=last, borrowed=in_last)

    def reserve(self, chain: Chain, length: int, spare: int = 0) -> bool:
        """Give the chain pages for this many tokens, if `spare` more pages would then remain."""
        missing = self.pages_for(length) - len(chain.pages)
        if missing > 0 and missing + spare > self.available:
            return False
        for _ in range(missing):
            if not self._free:
                self._remove(self._unused_leaves.popitem(last=False)[0])
            parent = chain.pages[-1] if chain.pages else self._root
            page = Page(heapq.heappop(self._free), parent)
            parent.children.append(page)
            self._hold(page)
            chain.pages.append(page)
            self.used = max(self.used, page.number + 1)
        return True

    def record(self, chain: Chain, tokens: Sequence[int]) -> None:
        """These tokens follow in the chain's reserved pages."""
        for token in tokens:
            chain.pages[chain.length // self.page_size].tokens.append(token)
            chain.length += 1

    def return_donor(self, chain: Chain) -> None:
        """The borrowed tokens have been copied, so their page may be evicted."""
        if chain.donor:
            self._drop(chain.donor)
            chain.donor = None

    def close(self, chain: Chain) -> None:
        """The sequence has ended, or must wait for room."""
        self.return_donor(chain)
        while chain.pages:
            self._drop(chain.pages.pop())

    def slots(self, pages: Sequence[Page], start: int, end: int) -> np.ndarray:
        """The slots of the positions from `start` up to `end`, in a sequence with these pages."""
        numbers = np.array([page.number for page in pages])
        in_page, offsets = np.divmod(np.arange(start, end), self.page_size)
        return numbers[in_page] * self.page_size + offsets
