"""Draw an eval split that does not leak: examples that belong together stay on one side of it."""

import numpy as np

from zerotune.data.order import Keys, shuffled
from zerotune.data.pool import ExamplePool

MOST_ROWS = 1000
"""The limit on an eval split whose size is not given."""
_COMMON_IMAGE_SHARE = 0.1
_COMMON_IMAGE_COUNT = 10
"""An image in more examples than both of these, such as a few-shot example, says nothing about any one answer."""


def _joined(rows: Keys, links: Keys) -> Keys:
    """For each example, the first key of its group. Examples are joined by their row, and by an equal link."""
    keys = np.arange(len(rows))
    _, row_index = np.unique(rows, return_inverse=True)
    _, link_index = np.unique(links, return_inverse=True)
    groups = keys
    while True:
        before = groups
        for index in (row_index, link_index):
            lowest = np.full(len(keys), len(keys))
            np.minimum.at(lowest, index, groups)
            groups = lowest[index]
        groups = groups[groups]  # This shortens a long chain of rows, which would otherwise take a pass for each.
        if np.array_equal(groups, before):
            return groups


def by_content(pool: ExamplePool) -> Keys:
    """Groups of identical rows."""
    return _joined(pool.row_ids(), pool.column("digest"))


def by_prompt(pool: ExamplePool) -> Keys:
    """Groups of rows with the same prompt. Documents have none, so for them only identical pieces count."""
    links = np.where(pool.has_prompt(), pool.column("prompt_digest"), pool.column("digest"))
    return _joined(pool.row_ids(), links)


def by_image(pool: ExamplePool, by_prompts: Keys) -> Keys:
    """Those groups, joined wherever they share an image, as several questions about one picture do."""
    keys = []
    images = []
    for part, own_keys in pool.keys_by_part():
        keys.append(np.repeat(own_keys, part.store.column("image_count")))
        images.append(np.fromiter((image.key for image in part.store.images()), np.int64))
    owners = np.concatenate(keys)
    links = np.concatenate(images)
    _, index, counts = np.unique(links, return_inverse=True, return_counts=True)
    is_telling = counts[index] <= max(_COMMON_IMAGE_COUNT, _COMMON_IMAGE_SHARE * len(pool))
    # The examples come first, so each group is named by an example's key. An image's key is negative, unlike theirs.
    rows = np.concatenate([by_prompts, by_prompts[owners[is_telling]]])
    return _joined(rows, np.concatenate([by_prompts, links[is_telling]]))[: len(pool)]


def _filling(sizes: Keys, order: Keys, wanted: int, most: int) -> list[int]:
    """The indices of groups of these sizes, taken in this order, that have as nearly `wanted` rows as possible.

    If every group is larger, it is the smallest one, provided that it has at most `most` rows.
    """
    chosen = []
    missing = wanted
    for index in order:
        if not missing:
            break
        if sizes[index] <= missing:
            chosen.append(index)
            missing -= sizes[index]
    if len(order) and not chosen and sizes.min() <= most:
        chosen.append(order[sizes[order].argmin()])
    return chosen


class Draw:
    """Holds out whole groups, source by source. A group may have rows of several sources."""

    def __init__(
        self, pool: ExamplePool, groupings: list[Keys], splittable: Keys, kept: Keys, seed: tuple[int, ...]
    ) -> None:
        """The groups are drawn from the `splittable` keys, and none that has any of the `kept` keys is held out."""
        self.row_ids = pool.row_ids()
        self.groupings = groupings
        _, first_of_row = np.unique(self.row_ids[splittable], return_index=True)
        self.one_key_per_row = splittable[first_of_row]
        self.kept = kept
        self.seed = seed
        self.rows_wanted = 0
        self.is_held_out = np.zeros(len(pool), bool)

    def _groups_from(self, groups: Keys, keys: Keys, wanted: int, most: int) -> Keys:
        rows_in_group = np.bincount(groups[self.one_key_per_row], minlength=len(groups))
        free = np.setdiff1d(groups[keys[~self.is_held_out[keys]]], groups[self.kept])
        order = shuffled(len(free), *self.seed)
        return free[_filling(rows_in_group[free], order, wanted, most)]

    def add_source(self, keys: Keys, count: int) -> None:
        """Hold out about `count` more rows, by the first grouping that gives this source a split."""
        self.rows_wanted += count
        missing = self.rows_wanted - len(np.unique(self.row_ids[self.is_held_out]))
        has_some = self.is_held_out[keys].any()
        if not count or (has_some and missing <= 0):
            return
        most = 0
        if not has_some:  # A group that is larger than was asked for is better than no split.
            most = min(len(np.unique(self.row_ids[keys])) // 2, max(count, MOST_ROWS))
        for groups in self.groupings:
            drawn = self._groups_from(groups, keys, max(1, missing), most)
            self.is_held_out |= np.isin(groups, drawn)
            if len(drawn) or has_some:
                return
