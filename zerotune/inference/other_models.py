"""The set-up of a run's other models: a reference model, a reward model and a teacher."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from zerotune.data.corpus import Corpus, tokenize_corpus
from zerotune.data.encode import Encoder
from zerotune.data.example import Example
from zerotune.data.tokenizer import load_tokenizer, model_stop_tokens
from zerotune.engine.build import ModelSetup
from zerotune.errors import UserError
from zerotune.model.heads.kinds import HeadOptions
from zerotune.model.loading.load import check_positions, load_config, positions
from zerotune.model.lora import stored_adapter
from zerotune.model.sizes import ModelSizes
from zerotune.model.structure.vocabulary import rows_needed
from zerotune.objectives.base import Needs
from zerotune.options.resolved import Execution, ModelSpec
from zerotune.preprocess.shapes import ParsedRow


def _spec(name: str, flag: str, trained: ModelSpec) -> ModelSpec:
    spec = ModelSpec(
        name,
        revision=trained.pinned(name),
        flag=flag,
        trust_remote_code=trained.trust_remote_code,
        ignored_tensors=trained.ignored_tensors,
        commits=trained.commits,
        seed=trained.seed,
        loading=trained.loading,
    )
    return stored_adapter.with_base_model(spec)


def reference_setup(name: str, trained: ModelSetup, corpus: Corpus) -> ModelSetup:
    """The reference model reads the trained model's tokens, and runs in 4 bits or in fp8 if that one does."""
    spec = replace(_spec(name, "--ref_model", trained.spec), load_in_4bit=trained.spec.load_in_4bit)
    config = load_config(spec)
    spec = replace(spec, vocabulary=rows_needed(trained.spec, config, trained.tokenizer, corpus))
    theirs, ours = load_tokenizer(spec).get_vocab(), trained.tokenizer.get_vocab()
    is_renumbered = any(ours.get(token, index) != index for token, index in theirs.items())
    if is_renumbered or len(theirs.keys() & ours.keys()) < 0.9 * len(ours):
        raise UserError(
            f"--ref_model {name} has another vocabulary than the model, so their log-probs cannot be compared."
        )
    check_positions(config, corpus.longest, name, corpus.longest_completion)
    longest = max(corpus.longest, min(trained.longest, positions(config) or trained.longest))
    return replace(trained, spec=spec, config=config, sizes=ModelSizes.of(config, spec), longest=longest)


def reward_setup(name: str, trained: ModelSetup) -> ModelSetup:
    """The reward model has its own tokenizer and chat template. Its `longest` is the most that it can read."""
    spec = _spec(name, "--reward_model", trained.spec)
    config = load_config(spec)
    if spec.stored_lora:
        has_one_output = stored_adapter.read_config(spec).task_type == "SEQ_CLS"
    else:
        is_classifier = any("ForSequenceClassification" in name for name in config.architectures or [])
        has_one_output = is_classifier and config.num_labels == 1
    if not has_one_output:
        raise UserError(
            f"--reward_model {name} is not a model with one score as its output. Train one with --objective reward."
        )
    config.num_labels = 1
    tokenizer = load_tokenizer(spec)
    # It has no LM head, so a row for a token that it lacks changes no score. An adapter has its own number of rows.
    vocabulary = 0 if spec.stored_lora and spec.loading.checks_tensors else len(tokenizer)
    spec = replace(spec, has_score_head=True, learns_to_score=False, vocabulary=vocabulary)
    return replace(
        trained,
        spec=spec,
        config=config,
        sizes=ModelSizes.of(config, spec),
        tokenizer=tokenizer,
        longest=max(2, positions(config) or 1 << 30),
        execution=replace(trained.execution, layouts=Execution.layouts, fp8=False),
    )


def teacher_setup(name: str, top_k: int | None, trained: ModelSetup, corpus: Corpus) -> ModelSetup:
    """The teacher reads the student's tokens, so each token must have the same id in both."""
    spec = _spec(name, "--teacher_model", trained.spec)
    config = load_config(spec)
    spec = replace(spec, vocabulary=rows_needed(trained.spec, config, trained.tokenizer, corpus))
    theirs, ours = load_tokenizer(spec).get_vocab(), trained.tokenizer.get_vocab()
    if differing := sorted({token for token, _ in theirs.items() ^ ours.items()}):
        ids = [vocabulary.get(differing[0], "none") for vocabulary in (theirs, ours)]
        raise UserError(
            f"--teacher_model {name} has another tokenizer than the student, so the two cannot be compared. "
            f"They differ in {len(differing):,} tokens: the id of {differing[0]!r} is {ids[0]} for the teacher and "
            f"{ids[1]} for the student. Choose a teacher of the student's family."
        )
    check_positions(config, corpus.longest, name, corpus.longest_completion)
    sizes, student = ModelSizes.of(config, spec), trained.sizes.vocabulary
    head = HeadOptions(top_k=min(top_k or 0, sizes.vocabulary, student), student_vocabulary=student)
    execution = replace(trained.execution, fp8=False)
    return replace(
        trained, spec=spec, config=config, sizes=sizes, longest=corpus.longest, execution=execution, head=head
    )


def stop_ids_of(teacher: ModelSetup) -> tuple[int, ...]:
    """The tokens that a teacher ends its answers with. It has the student's ids."""
    tokenizer = load_tokenizer(teacher.spec)
    tokens = (*model_stop_tokens(teacher.spec, tokenizer), tokenizer.eos_token)
    return tuple(dict.fromkeys(map(tokenizer.convert_tokens_to_ids, tokens)))


class Setups(NamedTuple):
    """The models that a run has beside the one that trains. Making this checks them, and loads no weights."""

    reference: ModelSetup | None
    reward: ModelSetup | None
    teacher: ModelSetup | None

    @classmethod
    def of(cls, needs: Needs, trained: ModelSetup, corpus: Corpus) -> "Setups":
        """Those that the objective names."""
        trained = trained.for_another_model()
        return cls(
            reference_setup(needs.reference_model, trained, corpus) if needs.reference_model else None,
            reward_setup(needs.reward_model, trained) if needs.reward_model else None,
            teacher_setup(needs.teacher_model, needs.teacher_top_k, trained, corpus) if needs.teacher_model else None,
        )


def sizes_beside(needs: Needs, trained: ModelSpec, own: ModelSizes) -> tuple[ModelSizes, ...]:
    """The sizes of the other models, for the plan. `own` are those of the model that trains."""
    named = {
        "--teacher_model": needs.teacher_model,
        "--reward_model": needs.reward_model,
        "--ref_model": needs.reference_model,
    }
    sizes = []
    for flag, name in named.items():
        if name:
            spec = replace(_spec(name, flag, trained), has_score_head=flag == "--reward_model")
            sizes.append(ModelSizes.of(load_config(spec), spec))
    if needs.samples and needs.reference and not needs.reference_model and not trained.uses_lora:
        sizes.append(own)  # A copy of the starting model stays loaded as the reference.
    return tuple(sizes)


def as_scored(encoder: Encoder, row: ParsedRow, answer: str, longest: int) -> Example:
    """The row's prompt with a generated answer, in a reward model's tokens."""
    said = [{"role": "assistant", "content": answer}] if isinstance(row.prompt, list) else answer
    [[[encoded]]] = encoder.encode([encoder.render(row._replace(answers=[said], template_kwargs=None))])
    ids = np.array(encoded.ids[-longest:], np.int32)
    return Example.of(ids[:1], ids[1:])


def retokenized(corpus: Corpus, setup: ModelSetup) -> tuple[Callable[[Example], Example], int]:
    """A function from an example to the same row as the reward model reads it, and the length of the longest row."""
    spec = corpus.spec
    own = {"max_length": setup.longest, "max_prompt_length": None, "chat_template_kwargs": None, "stop_tokens": ()}
    needs, options = replace(spec.needs, is_scored=True), spec.options.model_copy(update=own)
    theirs = tokenize_corpus(
        type(corpus.pipeline)(replace(spec, options=options, needs=needs, model=None), setup.tokenizer)
    )
    our_rows, their_rows = (
        zip(pool.row_ids().tolist(), pool.column("item").tolist(), pool.column("label").tolist(), strict=True)
        for pool in (corpus.pool, theirs.pool)
    )
    their_key = {row: key for key, row in enumerate(their_rows)}
    keys = np.array([their_key.get(row, -1) for row in our_rows])
    missing = np.intersect1d(np.flatnonzero(keys < 0), np.concatenate([corpus.train, corpus.eval]))
    if len(missing):
        raise UserError(
            f"--reward_model cannot score {corpus.pool[missing[0]].origin}: the row is too long for it, or is empty in "
            "its chat template."
        )
    return (lambda example: theirs.pool[keys[example.key]]), theirs.longest
