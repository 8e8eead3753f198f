"""The set-up of a run's other models: a reference model, a reward model and a teacher."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedConfig

from zerotune.data.corpus import Corpus, tokenize_corpus
from zerotune.data.encode import Encoder
from zerotune.data.example import Example
from zerotune.data.tokenizer import load_tokenizer, model_stop_tokens
from zerotune.engine.build import ModelSetup
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.model.heads.kinds import HeadOptions
from zerotune.model.loading.classifier import adapter_classes
from zerotune.model.loading.load import check_positions, load_config, positions
from zerotune.model.lora import stored_adapter
from zerotune.model.rope import config as rope
from zerotune.model.sizes import ModelSizes
from zerotune.model.structure.vocabulary import rows_needed
from zerotune.objectives.base import Needs
from zerotune.options.resolved import Execution, ModelSpec
from zerotune.preprocess.shapes import ParsedRow

_SHARED_VOCABULARY = 0.9
"""A reference model must know this fraction of the trained model's tokens. The others may have been added since."""
_ANY_LENGTH = 1 << 30
"""This stands for the length that a model without a limit on its positions can read."""


def _spec(name: str, flag: str, trained: ModelSpec) -> ModelSpec:
    spec = ModelSpec(
        name,
        revision=trained.pinned(name),
        flag=flag,
        trust_remote_code=trained.trust_remote_code,
        ignored_tensors=trained.ignored_tensors,
        commits=trained.commits,
        seed=trained.seed,
        max_pixels=trained.max_pixels,
        loading=trained.loading,
    )
    return stored_adapter.with_base_model(spec)


def _scaled_alike(reference: ModelSpec, trained: ModelSpec) -> ModelSpec:
    """A reference model gets the trained model's RoPE scaling only if both then have the same RoPE settings."""
    if not trained.rope_scaling:
        return reference
    scaled = replace(reference, rope_scaling=trained.rope_scaling)
    with contextlib.suppress(UserError):  # The scaling may not apply to a model of another kind.
        if rope.settings_of(load_config(scaled)) == rope.settings_of(load_config(trained)):
            return scaled
    return reference


def _longest_read(config: PreTrainedConfig, trained: ModelSetup, corpus: Corpus) -> int:
    """The longest sequence that a model of this config may be given in the trained model's tokens."""
    return max(corpus.longest, min(trained.longest, positions(config) or trained.longest))


def reference_setup(name: str, trained: ModelSetup, corpus: Corpus) -> ModelSetup:
    """The reference model reads the trained model's tokens, and runs in 4 bits or in fp8 if that one does."""
    spec = replace(_spec(name, "--ref_model", trained.spec), load_in_4bit=trained.spec.load_in_4bit)
    spec = _scaled_alike(spec, trained.spec)
    config = load_config(spec)
    spec = replace(spec, vocabulary=rows_needed(trained.spec, config, trained.tokenizer, corpus))
    reference_ids = load_tokenizer(spec).get_vocab()
    trained_ids = trained.tokenizer.get_vocab()
    is_renumbered = any(trained_ids.get(token, index) != index for token, index in reference_ids.items())
    shared_tokens = reference_ids.keys() & trained_ids.keys()
    if is_renumbered or len(shared_tokens) < _SHARED_VOCABULARY * len(trained_ids):
        raise UserError(
            f"--ref_model {name} has another vocabulary than the model, so their log-probs cannot be compared."
        )
    check_positions(config, corpus.longest, name, corpus.longest_completion, trains=False)
    longest = _longest_read(config, trained, corpus)
    return replace(trained, spec=spec, config=config, sizes=ModelSizes.of(config, spec), longest=longest)


def reward_setup(name: str, trained: ModelSetup) -> ModelSetup:
    """The reward model has its own tokenizer and chat template. Its `longest` is the most that it can read."""
    spec = _spec(name, "--reward_model", trained.spec)
    config = load_config(spec)
    if spec.stored_lora:
        has_one_output = stored_adapter.read_config(spec).task_type == "SEQ_CLS" and not adapter_classes(spec)
    else:
        architectures = config.architectures or []
        is_classifier = any("ForSequenceClassification" in architecture for architecture in architectures)
        has_one_output = is_classifier and config.num_labels == 1
    if not has_one_output:
        raise UserError(
            f"--reward_model {name} is not a model with one score as its output. Train one with --objective reward."
        )
    config.num_labels = 1
    tokenizer = load_tokenizer(spec)
    # It has no LM head, so a row for a token that it lacks changes no score. An adapter has its own number of rows.
    keeps_its_rows = spec.stored_lora and spec.loading.checks_tensors
    vocabulary = 0 if keeps_its_rows else len(tokenizer)
    spec = replace(spec, has_score_head=True, learns_to_score=False, vocabulary=vocabulary)
    return replace(
        trained,
        spec=spec,
        config=config,
        sizes=ModelSizes.of(config, spec),
        tokenizer=tokenizer,
        longest=max(2, positions(config) or _ANY_LENGTH),
        execution=replace(trained.execution, layouts=Execution.layouts, fp8=False),
    )


def teacher_setup(name: str, top_k: int | None, trained: ModelSetup, corpus: Corpus) -> ModelSetup:
    """The teacher reads the student's tokens, so each token must have the same id in both."""
    spec = _spec(name, "--teacher_model", trained.spec)
    config = load_config(spec)
    spec = replace(spec, vocabulary=rows_needed(trained.spec, config, trained.tokenizer, corpus))
    teacher_ids = load_tokenizer(spec).get_vocab()
    student_ids = trained.tokenizer.get_vocab()
    # The symmetric difference has the tokens that one of the two lacks, and those whose ids differ.
    differing = {token for token, _ in teacher_ids.items() ^ student_ids.items()}
    if differing:
        token = min(differing)
        teacher_id = teacher_ids.get(token, "none")
        student_id = student_ids.get(token, "none")
        raise UserError(
            f"--teacher_model {name} has another tokenizer than the student, so the two cannot be compared. "
            f"They differ in {len(differing):,} tokens: the id of {token!r} is {teacher_id} for the teacher and "
            f"{student_id} for the student. Choose a teacher of the student's family."
        )
    check_positions(config, corpus.longest, name, corpus.longest_completion, trains=False)
    sizes = ModelSizes.of(config, spec)
    student_vocabulary = trained.sizes.vocabulary
    top_k = min(top_k or 0, sizes.vocabulary, student_vocabulary)
    head = HeadOptions(top_k=top_k, student_vocabulary=student_vocabulary)
    execution = replace(trained.execution, fp8=False)
    longest = _longest_read(config, trained, corpus)
    return replace(trained, spec=spec, config=config, sizes=sizes, longest=longest, execution=execution, head=head)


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
        reference = None
        reward = None
        teacher = None
        if needs.reference_model:
            reference = reference_setup(needs.reference_model, trained, corpus)
        if needs.reward_model:
            reward = reward_setup(needs.reward_model, trained)
        if needs.teacher_model:
            teacher = teacher_setup(needs.teacher_model, needs.teacher_top_k, trained, corpus)
        return cls(reference, reward, teacher)


def sizes_beside(needs: Needs, trained: ModelSpec, own: ModelSizes, streams: bool = False) -> tuple[ModelSizes, ...]:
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
    if (needs.samples or streams) and needs.reference and not needs.reference_model and not trained.uses_lora:
        sizes.append(own)  # A copy of the starting model stays loaded as the reference.
    return tuple(sizes)


def as_scored(encoder: Encoder, row: ParsedRow, answer: list[Json], longest: int) -> Example:
    """The row's prompt with a generated answer, in a reward model's tokens."""
    is_chat = isinstance(row.prompt, list)
    completion = answer if is_chat else answer[0]["content"]
    rendered = encoder.render(row._replace(answers=[completion], template_kwargs=None))
    [[[encoded]]] = encoder.encode([rendered])
    # The score is read at the last token, so a text that is too long loses its start.
    ids = np.array(encoded.ids[-longest:], np.int32)
    return Example.of(ids[:1], ids[1:])


def _row_identities(corpus: Corpus) -> Iterator[tuple[object, ...]]:
    """For each example, in the order of their keys, what identifies it under any tokenizer."""
    for part in corpus.pool.parts:
        columns = [part.store.column(name).tolist() for name in ("row", "item", "label")]
        yield from zip(itertools.repeat(part.store.name), *columns)


def retokenized(corpus: Corpus, setup: ModelSetup) -> tuple[Callable[[Example], Example], int]:
    """A function from an example to the same row as the reward model reads it, and the length of the longest row."""
    spec = corpus.spec
    changes = {"max_length": setup.longest, "max_prompt_length": None, "chat_template_kwargs": None, "stop_tokens": ()}
    changes |= {"drop_long_rows": False, "max_examples": None}
    needs = replace(spec.needs, is_scored=True)
    options = spec.options.model_copy(update=changes)
    pipeline = type(corpus.pipeline)(replace(spec, options=options, needs=needs, model=None), setup.tokenizer)
    reward_corpus = tokenize_corpus(pipeline)
    # Each tokenizer may drop other rows, so an example's key can differ between the two corpora.
    reward_key_of = {row: key for key, row in enumerate(_row_identities(reward_corpus))}
    reward_keys = np.array([reward_key_of.get(row, -1) for row in _row_identities(corpus)])
    missing = np.intersect1d(np.flatnonzero(reward_keys < 0), np.concatenate([corpus.train, corpus.eval]))
    if len(missing):
        raise UserError(
            f"--reward_model cannot score {corpus.pool[missing[0]].origin}: the row is too long for it, or is empty in "
            "its chat template."
        )

    def retokenize(example: Example) -> Example:
        return reward_corpus.pool[reward_keys[example.key]]

    return retokenize, reward_corpus.longest
