"""The notices about a TRL recipe: how it was read, and where TRL would compute something else."""

import re
from collections.abc import Iterator

import numpy as np

from zerotune import console
from zerotune.data.encode import TOKEN_SPANS_THE_SEAM
from zerotune.objectives.dpo import DPO
from zerotune.objectives.kto import KTO
from zerotune.objectives.sft import SFT
from zerotune.planning.job import Job


def _in_the_data(job: Job) -> Iterator[str]:
    settings = job.settings
    corpus = job.corpus
    recipe = settings.recipe
    counts = [part.counts for part in corpus.pool.parts]
    remarks: set[str] = set()
    for part_counts in counts:
        remarks.update(part_counts.remarks)
    if recipe.packs:
        mean_length = corpus.pool.column("tokens")[corpus.train].mean()
        row_length = settings.data.document_length or settings.data.max_length or mean_length
        per_row = max(1, row_length / mean_length)
        size = settings.general.batch_size
        yield (
            f"with packing, a step of TRL's has {size} rows of up to {row_length:,} tokens, and a step "
            f"here has {size} examples. --batch_size {round(size * per_row)} would give about the same tokens per step"
        )
    if job.objective.needs.data.sampling:
        yield "the completions are other random draws"
    elif corpus.has_chats:
        difference = (
            "the loss covers each assistant turn after its serving prompt, up to its end-of-turn token. TRL also "
            "counts what the template adds after that token"
        )
        if job.objective.name == SFT.name and not recipe.masks_user_turns:
            difference += ", and in rows of messages the system and user turns (assistant_only_loss)"
        yield difference
    elif recipe.eos_token not in (None, job.setup.tokenizer.eos_token):
        yield f"plain text ends with the tokenizer's {job.setup.tokenizer.eos_token}, and not with the eos_token"
    if TOKEN_SPANS_THE_SEAM in remarks:
        yield "where a token would span the end of a prompt, such as its last space, the answer is tokenized on its own"
    if "document_split" in remarks:
        yield "long documents are split, where TRL truncates them, so there are more examples and steps"
    if remarks & {"prompt_cut", "turns_dropped"}:
        yield "long rows lose the start of their prompt or whole turns, where TRL cuts them at max_length"
    # TRL drops a reward model's long pairs too.
    if any(part_counts.dropped.keys() - {"long_row"} or part_counts.bad for part_counts in counts):
        yield "some rows are dropped, which changes the order of the others and may change the number of steps"
    left_over = len(corpus.train) % settings.general.batch_size
    if left_over and settings.general.drop_last and len(corpus.train) == left_over:
        yield "the data has fewer prompts than one step, which TRL refuses"
    if left_over and not settings.general.drop_last and settings.ranks > 1:
        yield "an epoch's last step has only the examples that are left, where TRL may fill it up with repeated ones"
    for _, keys in corpus.pool.keys_by_part():
        if np.isin(keys, corpus.eval).any() and np.isin(keys, corpus.train).any():
            yield "the eval examples are a random draw from the training rows, so the training examples are others too"
            break


def _in_the_maths(job: Job) -> Iterator[str]:
    settings = job.settings
    spec = job.setup.spec
    if job.objective.name == KTO.name and not settings.values["kto_zero_baseline"]:
        yield "the KL baseline joins each prompt to a fixed other answer, and in TRL to one from the same micro-batch"
    if settings.values["label_smoothing"] and settings.values["loss"] == "sigmoid":
        yield "label_smoothing makes the sigmoid loss cDPO, where current TRL ignores it"
    if settings.values["loss"] == "orpo" or (settings.values["loss"] == "simpo" and settings.values["sft_weight"]):
        yield "the SFT term covers only the chosen answer, and in TRL's ORPO and CPO trainers may cover its prompt"
    if job.setup.sizes.chosen_experts:
        yield "the router's load-balancing loss is computed per example, and in TRL per micro-batch"
    if spec.load_in_4bit and not settings.recipe.quantizes_twice:
        yield "the 4-bit weights have double quantization, as with use_bnb_nested_quant: true"
    config = job.setup.config.get_text_config().to_dict()
    has_dropout = any(
        re.search("dropout|pdrop", name) and isinstance(value, float) and value for name, value in config.items()
    )
    if has_dropout and job.objective.needs.samples and not settings.recipe.disables_dropout:
        yield "the model's own dropout is off, as with disable_dropout: true"
    has_stored_head = any("SequenceClassification" in name for name in job.setup.config.architectures or ())
    if spec.has_score_head and not has_stored_head:
        yield "a new score head starts from other random weights"


def give(job: Job) -> None:
    """Say how the recipe was read, which of its keys have no effect, and where TRL would compute something else."""
    settings = job.settings
    recipe = settings.recipe
    is_recipe = settings.general.follow_trainer
    if is_recipe or recipe.batch_follows_ranks:
        summary = f"the batch size over all ranks is {settings.general.batch_size}"
        if settings.adapters.lora_targets:
            summary += f", and LoRA adapts {', '.join(settings.adapters.lora_targets)}"
        if is_recipe:
            summary += ". What the recipe leaves out has TRL's default"
        console.notice(summary)
    if is_recipe and job.objective.name == DPO.name and settings.given.isdisjoint(("objective", "loss")):
        console.notice(
            "the recipe has pairs and names no loss, so DPO is assumed. For another loss, run `zerotune orpo` or "
            "`zerotune simpo`, or set loss_type"
        )
    for remark in recipe.remarks:
        console.notice(remark)
    if recipe.unused:
        console.notice(f"these keys have no effect here, and do not change the result: {', '.join(recipe.unused)}")
    differences = list(recipe.differences)
    if is_recipe or recipe.packs:
        differences.extend(_in_the_data(job))
    if is_recipe:
        differences.extend(_in_the_maths(job))
    if differences:
        bullets = "".join(f"\n  - {difference}" for difference in differences)
        console.notice(f"the result differs from TRL's in these ways:{bullets}")
