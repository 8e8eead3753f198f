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
        held_out = corpus.digests(corpus.eval) if corpus.pinned is None else corpus.pinned
        return cls(corpus.digests(corpus.train), held_out, corpus.pinned is not None, order.rearranged)

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "ExampleList | None":
        """Read a checkpoint's list, if it has one."""
        if EXAMPLES not in checkpoint.files():
            return None
        arrays = load((checkpoint.path / EXAMPLES).read_bytes())
        orders = {
            int(name.removeprefix("order_")): order for name, order in arrays.items() if name.startswith("order_")
        }
        return cls(arrays["train"], arrays["held_out"], bool(arrays["is_pinned"][0]), orders)

    def as_file(self) -> bytes:
        """The bytes of examples.safetensors."""
        orders = {f"order_{epoch}": order for epoch, order in self.rearranged.items()}
        return save({"train": self.train, "held_out": self.held_out, "is_pinned": np.array([self.is_pinned]), **orders})


def _match(old: Keys, new: Keys) -> tuple[Keys, Keys]:
    """The position in `new` of each digest in `old`, or -1; and the positions left over. Duplicates pair up in turn."""
    places: dict[int, deque[int]] = defaultdict(deque)
    for position, digest in enumerate(new.tolist()):
        places[digest].append(position)
    matched = np.array([places[digest].popleft() if places[digest] else -1 for digest in old.tolist()], np.int64)
    return matched, np.setdiff1d(np.arange(len(new)), matched)


def continue_on_changed_data(
    before: ExampleList | None, state: CheckpointState, corpus: Corpus, order: DataOrder
) -> None:
    """Say what has changed, and rearrange the present epoch so that its remaining steps take what it has not seen."""
    done, total = state["step"], len(corpus.train)
    if done >= order.total:
        raise UserError(
            f"the changed data has {total:,} examples, which makes this a run of {order.total:,} steps, and "
            f"{done:,} are "
            "already done. To train on the examples that it has not seen, raise --max_steps or --num_train_epochs."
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
    seen, unseen = (
        part[part >= 0] for part in np.split(matched[earlier.of_epoch(old_epoch)], [old_steps * order.batch_size])
    )
    epoch, steps = divmod(done, order.steps_per_epoch)
    position = steps * order.batch_size
    order.rearranged = {epoch: np.roll(np.concatenate([unseen, added, seen]), position)}

    examples = [corpus.pool[key].origin for key in corpus.train[added[:3]]]
    new = f"{len(added):,} {'is' if len(added) == 1 else 'are'} new" + (
        f" ({console.some(examples, len(added))})" if examples else ""
    )
    gone = int((matched < 0).sum())
    surplus = len(unseen) + len(added) - (total - position)
    exceptions = f", but has no room for {surplus:,} of them" if surplus > 0 else f", and repeats {-surplus:,} others"
    console.notice(
        f"the training data has changed: of its {len(before.train):,} examples {gone:,} "
        f"{'is' if gone == 1 else 'are'} gone, "
        f"and {new}. The rest of this epoch takes those that it has not seen{exceptions if surplus else ''}"
    )
    if leaked := int(np.isin(corpus.digests(corpus.eval), before.train).sum()):
        console.notice(f"{leaked:,} eval examples were in the earlier training data, which flatters the eval loss")
