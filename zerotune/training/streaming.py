"""Open a run's stream, with the checks that its later rows suit a run that was set up for its first ones."""

import shlex
from collections.abc import Iterator

from zerotune import console
from zerotune.checkpoint.stored import STREAM, Checkpoint
from zerotune.data import classes
from zerotune.data.pool import TokenizedPart
from zerotune.data.stream.buffers import Check
from zerotune.data.stream.feed import Stream
from zerotune.distributed.ranks import Ranks
from zerotune.errors import UserError
from zerotune.inference.other_models import Setups
from zerotune.model.loading.load import check_positions
from zerotune.planning.job import Job


class _Lengths:
    """Holds each sequence against the models' context lengths, and against what the memory was planned for."""

    def __init__(self, job: Job, others: Setups) -> None:
        self.setups = [setup for setup in (job.setup, others.reference, others.teacher) if setup]
        self.sampled = job.corpus.longest_completion
        self.planned = job.corpus.longest

    def __call__(self, part: TokenizedPart) -> None:
        lengths = part.store.column("longest") + self.sampled
        longest = int(lengths.max(initial=0))
        if longest <= self.planned:
            return
        where = f"{part.store.name}, row {part.store.column('row')[lengths.argmax()]}"
        for index, setup in enumerate(self.setups):
            try:
                check_positions(setup.config, longest, setup.spec.name, self.sampled, trains=index == 0)
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
        console.notice(
            f"{where} has {longest:,} tokens, and the memory was planned for {self.planned:,}. If it does not fit, "
            "the run saves and stops. Then resume it with a --max_length"
        )
        self.planned = 2 * longest  # Only a much longer row is worth another notice.


class _AddedTokens:
    """The sample has decided how many embeddings the model has."""

    def __init__(self, job: Job) -> None:
        rows = max(job.setup.spec.vocabulary, job.setup.config.get_text_config().vocab_size)
        added = job.setup.tokenizer.added_tokens_decoder
        self.without_a_row = {token_id: token.content for token_id, token in added.items() if token_id >= rows}

    def __call__(self, part: TokenizedPart) -> None:
        found, _ = part.store.added_token_ids(self.without_a_row)
        if found:
            raise UserError(
                f"{part.store.name} has the token {self.without_a_row[min(found)]}, which the stream's first rows "
                "lack, and the model has no embedding for it. Remove it or, in a new run, name it in --special_tokens."
            )


class _Labels:
    """The sample has decided a classifier's classes, unless the user has listed them."""

    def __init__(self, job: Job) -> None:
        self.names = job.corpus.classes
        sample_has_dropped = any("minus_one" in part.counts.dropped for part in job.corpus.training.parts)
        self.may_drop_minus_one = sample_has_dropped or "classes" in job.settings.given

    def __call__(self, part: TokenizedPart) -> None:
        advice = "They were decided at the start. Fix the label or, for a new run, list all classes with --classes."
        classes.check_labels([part], self.names, advice)
        rows = part.counts.dropped.get("minus_one")
        if rows and not self.may_drop_minus_one:
            raise UserError(
                f"{part.store.name} has the label -1, which the stream's first rows lack ({rows}). If it marks an "
                f"unlabelled row, resume with --classes {shlex.join(self.names)}, which drops those rows. If it is a "
                "class, add it to --classes in a new run."
            )


def _checks(job: Job, others: Setups) -> Iterator[Check]:
    yield _Lengths(job, others)
    yield _AddedTokens(job)
    if job.corpus.classes:
        yield _Labels(job)


def new_stream(job: Job, ranks: Ranks) -> Stream | None:
    """The run's stream, if it has one. Nothing is read yet."""
    if not job.settings.data.streaming:
        return None
    return Stream(job.corpus, job.order, ranks.on_first, job.objective.needs.max_staleness)


def open_stream(stream: Stream, job: Job, others: Setups, checkpoint: Checkpoint | None) -> None:
    """Read the first rows, or those at the checkpoint's position. All ranks call this."""
    done = 0
    stored = None
    if checkpoint:
        done = checkpoint.state()["step"]
        if STREAM in checkpoint.files():
            stored = (checkpoint.path / STREAM).read_bytes()
    stream.open(list(_checks(job, others)), done, stored, job.settings.saving.allow_changed_data)
