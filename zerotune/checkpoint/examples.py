"""Which examples a run trains on and holds out, so that it can resume sensibly after its data has been fixed."""

from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load, save

from zerotune import console
from zerotune.checkpoint.stored import EXAMPLES, Checkpoint
from zerotune.data.corpus import Corpus
from zerotune.data.order import DataOrder, Keys
from zerotune.errors import UserError
from zerotune.formats import CheckpointState

_GONE = -1
"""The position of an example that the changed data no longer has."""
_EXAMPLES_SHOWN = 3


@dataclass(frozen=True)
class ExampleList:
    """The content of a checkpoint's examples.safetensors."""

    train: Keys
    """A digest of each training example, in file order."""
    held_out: Keys
    is_pinned: bool
    """Whether the held-out rows are those of `held_out`, and not a random --eval_fraction of the present rows."""
    rearranged: dict[int, Keys]
    """See `DataOrder.rearranged`."""

    @classmethod
    def of(cls, corpus: Corpus, order: DataOrder) -> "ExampleList":
        """The list of a run's examples."""
        held_out = corpus.pinned
        if held_out is None:
            held_out = corpus.digests(corpus.eval)
        return cls(corpus.digests(corpus.train), held_out, corpus.pinned is not None, order.rearranged)

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "ExampleList | None":
        """Read a checkpoint's list, if it has one."""
        if EXAMPLES not in checkpoint.files():
            return None
        arrays = load((checkpoint.path / EXAMPLES).read_bytes())
        orders = {}
        for name, order in arrays.items():
            if name.startswith("order_"):
                epoch = int(name.removeprefix("order_"))
                orders[epoch] = order
        return cls(arrays["train"], arrays["held_out"], bool(arrays["is_pinned"][0]), orders)

    def as_file(self) -> bytes:
        """The bytes of examples.safetensors."""
        orders = {f"order_{epoch}": order for epoch, order in self.rearranged.items()}
        return save({"train": self.train, "held_out": self.held_out, "is_pinned": np.array([self.is_pinned]), **orders})


def mention_changed_eval_set(before: ExampleList, corpus: Corpus) -> None:
    """Give a notice if a run resumes with other eval examples than it had."""
    now = corpus.digests(corpus.eval)
    if len(before.held_out) and not np.array_equal(np.sort(now), np.sort(before.held_out)):
        console.notice(
            f"the eval set has changed from {len(before.held_out):,} to {console.counted(len(now), 'example')}, so "
            "the eval metrics from here on cannot be compared with the earlier ones"
        )


def _match(old: Keys, new: Keys) -> tuple[Keys, Keys]:
    """The position in `new` of each digest in `old`, or `_GONE`; and the positions left over."""
    # Each digest has a queue, so that duplicates pair up in turn.
    unmatched: dict[int, deque[int]] = defaultdict(deque)
    for position, digest in enumerate(new.tolist()):
        unmatched[digest].append(position)
    positions = []
    for digest in old.tolist():
        if unmatched[digest]:
            positions.append(unmatched[digest].popleft())
        else:
            positions.append(_GONE)
    matched = np.array(positions, np.int64)
    return matched, np.setdiff1d(np.arange(len(new)), matched)


def _count_with_verb(count: int) -> str:
    return "1 is" if count == 1 else f"{count:,} are"


def _mention_changes(before: ExampleList, corpus: Corpus, gone: int, added: Keys, surplus: int) -> None:
    """`surplus` is the number of unseen examples less the room that the present epoch has left."""
    new = f"{_count_with_verb(len(added))} new"
    examples = [corpus.pool[key].origin for key in corpus.train[added[:_EXAMPLES_SHOWN]]]
    if examples:
        new += f" ({console.some(examples, len(added))})"
    exceptions = ""
    if surplus > 0:
        exceptions = f", but has no room for {surplus:,} of them"
    elif surplus < 0:
        exceptions = f", and repeats {-surplus:,} others"
    console.notice(
        f"the training data has changed: of its {len(before.train):,} examples {_count_with_verb(gone)} gone, "
        f"and {new}. The rest of this epoch takes those that it has not seen{exceptions}"
    )
    leaked = int(np.isin(corpus.digests(corpus.eval), before.train).sum())
    if leaked:
        console.notice(f"{leaked:,} eval examples were in the earlier training data, which flatters the eval loss")


def continue_on_changed_data(
    before: ExampleList | None, state: CheckpointState, corpus: Corpus, order: DataOrder
) -> None:
    """Say what has changed, and rearrange the present epoch so that its remaining steps take what it has not seen."""
    done = state["step"]
    total = len(corpus.train)
    if done >= order.total:
        raise UserError(
            f"the changed data has {total:,} examples, which makes this a run of {order.total:,} steps, and "
            f"{done:,} are already done. To train on the examples that it has not seen, raise --max_steps or "
            "--num_train_epochs."
        )
    if before is None:
        console.notice(
            f"the training data has changed from {state['identity']['training data']} to {total:,} examples. The "
            "checkpoint does not list its examples, so the rest of this epoch may repeat some and miss others, and "
            "rows that --eval_fraction holds out may have been trained on"
        )
        return
    earlier = order.of_other_examples(len(before.train), before.rearranged)
    old_epoch, old_steps = divmod(done, earlier.steps_per_epoch)
    matched, added = _match(before.train, corpus.digests(corpus.train))
    # This is the interrupted epoch in its old order, with each example as its position in the changed data.
    old_order = matched[earlier.of_epoch(old_epoch)]
    seen, unseen = np.split(old_order, [earlier.examples_taken(old_steps)])
    seen = seen[seen != _GONE]
    unseen = unseen[unseen != _GONE]

    epoch, steps = divmod(done, order.steps_per_epoch)
    position = order.examples_taken(steps)
    # The roll puts the unseen examples at the position from which the next step reads.
    order.rearranged = {epoch: np.roll(np.concatenate([unseen, added, seen]), position)}

    gone = int((matched == _GONE).sum())
    surplus = len(unseen) + len(added) - (total - position)
    _mention_changes(before, corpus, gone, added, surplus)
