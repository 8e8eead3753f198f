"""Draw an eval split that does not leak: examples that belong together stay on one side of it."""

import numpy as np

from zerotune.data.order import Keys
from zerotune.data.pool import ExamplePool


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


def draw(sizes: Keys, order: Keys, wanted: int, most: int) -> Keys:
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
    if wanted and len(order) and not chosen and sizes.min() <= most:
        chosen.append(order[sizes[order].argmin()])
    return np.array(chosen, np.int64)
