"""At start-up, prove on a small probe that the fast path computes what the model's own forward does."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedConfig, PreTrainedModel

from zerotune import console
from zerotune.attention import interface
from zerotune.attention.interface import AttentionUse, Packing, Unsupported
from zerotune.data.example import Example
from zerotune.data.prefixes import Ids
from zerotune.distributed import patches
from zerotune.errors import UserError, first_line, is_out_of_memory
from zerotune.kernels.choice import close
from zerotune.model.heads.lm import ChunkedLMHead, LogitTransform
from zerotune.model.layers import undisturbed
from zerotune.model.path import ForwardPath
from zerotune.model.recurrence import unshared
from zerotune.model.structure.skeleton import body, decoder_layers, layer_configs, recurrent_modules
from zerotune.packing.batch import Batch, collate
from zerotune.packing.scan import SHORTEST_NODE

STATE_OUTSIDE_ATTENTION = "state passes from one example to the next outside attention"


def _probe(vocabulary: int, prefix: int = 9) -> list[Example]:
    """A single answer, and a tree with a pair and two more answers. Its prefixes take both routes of the schedule."""
    random = np.random.RandomState(0)

    def ids(count: int) -> Ids:
        return random.randint(vocabulary // 8, vocabulary // 2, count).astype(np.int32)

    system, question = ids(prefix), ids(2)
    prompt = np.concatenate([system, question])
    single = Example.of(ids(3), ids(4))
    single.sequences[0].input_ids[0] = vocabulary // 2  # No other sequence can start with this, so there are two trees.
    return [single, Example.of(prompt, ids(3), ids(2)), *(Example.of(system, ids(2)) for _ in "ab")]


def run_packed(model: PreTrainedModel, batch: Batch, backends: Sequence[str]) -> tuple[Tensor, list[AttentionUse]]:
    """The last hidden state, and what each layer asked of attention."""
    assert batch.schedule is not None and batch.position_ids is not None
    packing = Packing(batch.schedule, batch.position_ids, backends)
    inputs = {"input_ids": batch.input_ids, "position_ids": batch.position_ids, "use_cache": False}
    return body(model)(**inputs, packing=packing).last_hidden_state, packing.seen


def try_packed(
    model: PreTrainedModel, batch: Batch, backends: Sequence[str], longest: int
) -> tuple[Tensor, list[AttentionUse]]:
    """Switch to packed attention and run. Returns the last hidden state, and what each layer asked of attention.

    Raises Unsupported for each obstacle that shows without reading a value.
    """
    text = model.config.get_text_config()
    model.set_attn_implementation(interface.NAME)
    if text._attn_implementation != interface.NAME and not recurrent_modules(model):
        raise Unsupported("it does not use transformers' attention interface")
    hidden, uses = run_packed(model, batch, backends)
    if not uses and not recurrent_modules(model):
        raise Unsupported("it does not use transformers' attention interface")
    chunk = getattr(text, "attention_chunk_size", None)
    is_chunked = "chunked_attention" in (getattr(text, "layer_types", None) or ["chunked_attention"])
    if is_chunked and chunk and chunk < longest and not any(use.variant.chunk for use in uses):
        raise Unsupported("its attention's chunks are only in the mask")
    slides = "sliding_attention" in (getattr(text, "layer_types", None) or ["sliding_attention"])
    window = min(filter(None, (getattr(layer, "sliding_window", None) for layer in layer_configs(model))), default=None)
    if slides and window and window < longest and not any(use.variant.window for use in uses):
        raise Unsupported("its sliding window is only in the mask")
    return hidden, uses


def raised_when_packed(error: Exception) -> str:
    """An exception, as the reason why a model cannot be packed."""
    return f"a packed row makes it raise {type(error).__name__}: {first_line(error)}"


def padding_notice(class_name: str, reason: str) -> str:
    """The notice that a model cannot be packed."""
    return f"{class_name} falls back to the slower padded path (--layout padded), because {reason}"


class _Check:
    def __init__(self, model: PreTrainedModel, device: torch.device, scalar: bool) -> None:
        self.model, self.scalar, self.text = model, scalar, model.config.get_text_config()
        # A scan hands its state on only after a longer prefix.
        examples = _probe(self.text.vocab_size, SHORTEST_NODE + 1 if recurrent_modules(model) else 9)
        pad = getattr(self.text, "pad_token_id", None)
        self.packed, self.padded = (
            collate(examples, "tree", pad).to(device),
            collate(examples, "padded", pad).to(device),
        )
        self.transform = LogitTransform()
        self.second_tree = next(branch.start for branch in self.packed.branches[1:] if branch.depth == 0)
        self.head = getattr(model, "score", None) if scalar else model.get_output_embeddings()

    def own_forward(self) -> tuple[Tensor | None, bool]:
        """Run the model's own forward. Returns the head's input, and whether the layers can be ZeRO-3 leaves.

        The input is None if the model does something unknown to its logits.
        """
        seen: dict[str, Tensor] = {}
        calls: list[bool] = []

        def swap_logits(_: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
            seen["hidden"], seen["logits"] = inputs[0], LogitTransform.probe(logits)
            return seen["logits"].clone()

        def note_call(_: nn.Module, args: tuple[object, ...], output: object) -> None:
            # A leaf's gradients are reduced in a backward hook, which PyTorch runs only for such inputs and outputs.
            calls.append(bool(args) and isinstance(args[0], Tensor) and isinstance(output, Tensor | tuple))

        layers = decoder_layers(self.model)
        with contextlib.ExitStack() as hooks:
            if self.head is not None:
                hooks.enter_context(self.head.register_forward_hook(swap_logits))
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(note_call))
            logits = self.model(
                input_ids=self.padded.input_ids, attention_mask=self.padded.attention_mask, use_cache=False
            ).logits
        owned = [id(parameter) for layer in layers for parameter in layer.parameters()]
        leaves = calls == [True] * len(layers) and len(owned) == len(set(owned))
        if not seen or seen["hidden"].dim() != 3 or not (self.scalar or ChunkedLMHead.fits(self.head)):
            return None, leaves
        if self.scalar:
            expected = seen["logits"].flatten(0, 1)[self.padded.score_slots]
        else:
            self.transform = LogitTransform.measured(logits)
            expected = self.transform.apply_(seen["logits"])
        known = expected.shape == logits.shape and torch.allclose(
            expected.float(), logits.float(), rtol=0.02, atol=0.02
        )
        return seen["hidden"] if known else None, leaves

    def is_causal(self) -> bool:
        """Whether the start of a padded row has the same logits without what comes after it."""
        ids, mask = self.padded.input_ids, self.padded.attention_mask
        whole = self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits
        return close(self.model(input_ids=ids[:1, :5], use_cache=False).logits, whole[:1, :5])

    def _agrees(self, hidden: Tensor, batch: Batch, own: Tensor) -> bool:
        return close(hidden.flatten(0, 1)[batch.groups.slots], own.flatten(0, 1)[self.padded.groups.slots])

    def head_splits(self, own: Tensor) -> bool:
        outputs = body(self.model)(
            input_ids=self.padded.input_ids, attention_mask=self.padded.attention_mask, use_cache=False
        )
        return hasattr(outputs, "last_hidden_state") and self._agrees(outputs.last_hidden_state, self.padded, own)

    def leaky_kinds(self) -> set[str]:
        """The classes of the recurrent modules that do not follow the tree, judging by the first of each."""
        leaky = set()

        def compare(kind: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
            expected, tokens = unshared.by_sequence(forward, *args, **kwargs), self.packed.input_ids.shape

            def poisoned(value: Tensor) -> Tensor:
                return self._poisoned(value) if value.is_floating_point() and value.shape[:2] == tokens else value

            try:
                bad_args, bad_kwargs = tree_map_only(Tensor, poisoned, (args, kwargs))
                results = (expected, forward(*args, **kwargs), forward(*bad_args, **bad_kwargs))
                theirs, ours, bad = (tree_leaves(result)[0][0] for result in results)
                if bad[self.second_tree :].isnan().any() or not all(map(close, ours, theirs)):
                    leaky.add(kind)
            except (TypeError, KeyError, ValueError):  # It calls the wrapped functions in another way.
                leaky.add(kind)
            return expected

        with contextlib.ExitStack() as stack:
            checked = set[str]()
            for module in recurrent_modules(self.model):
                kind = type(module).__name__
                function = unshared.by_sequence if kind in checked else functools.partial(compare, kind)
                stack.enter_context(patches.forward_wrapped(module, function))
                checked.add(kind)
            if checked:
                self.model.set_attn_implementation(interface.NAME)
                run_packed(self.model, self.packed, ["eager"])
        return leaky

    def _poisoned(self, hidden: Tensor) -> Tensor:
        """NaN in the first tree reaches whatever depends on it, however faintly and in any precision."""
        return hidden.index_fill(1, torch.arange(self.second_tree, device=hidden.device), torch.nan)

    def packs(self, own: Tensor, backends: Sequence[str], longest: int) -> list[AttentionUse]:
        """What the layers ask of attention. Raises Unsupported, with the reason, if the model cannot be packed."""
        hidden, uses = try_packed(self.model, self.packed, backends, longest)
        with self.model.get_input_embeddings().register_forward_hook(lambda *args: self._poisoned(args[-1])):
            if run_packed(self.model, self.packed, ["eager"])[0][0, self.second_tree :].isnan().any():
                raise Unsupported(STATE_OUTSIDE_ATTENTION)
        if not self._agrees(hidden, self.packed, own):
            raise Unsupported("its packed output differs from its own")
        return uses


def _rope_depends_on_length(text: PreTrainedConfig, longest: int) -> bool:
    rope = getattr(text, "rope_parameters", None) or {}
    trained = rope.get("original_max_position_embeddings") or getattr(text, "max_position_embeddings", longest)
    return rope.get("rope_type") in ("dynamic", "longrope") and longest > trained


def _reason(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    return str(error) if isinstance(error, Unsupported) else raised_when_packed(error)


def _leaky_kinds(check: _Check, any_rank: Callable[[object], Any]) -> tuple[str, ...]:
    """The classes of the recurrent modules that cannot follow a tree."""
    leaky: set[str] = set()
    with contextlib.suppress(Exception):  # The next check meets the same error, and reports it.
        leaky = check.leaky_kinds()
    return tuple(sorted(any_rank(leaky) or ()))


def _try_packing(
    check: _Check, own: Tensor, backends: Sequence[str], longest: int, unshared_kinds: Sequence[str]
) -> tuple[Sequence[AttentionUse], str | None]:
    """What the layers ask of attention, or else the reason why the model cannot be packed."""
    try:
        with contextlib.ExitStack() as stack:
            for module in recurrent_modules(check.model):
                if type(module).__name__ in unshared_kinds:
                    stack.enter_context(patches.forward_wrapped(module, unshared.by_sequence))
            uses = check.packs(own, backends, longest)
    except Exception as error:
        return (), _reason(error)
    used = {use.backend for use in uses}
    if slower := sorted(used - {backends[0]}):
        where = "some layers" if backends[0] in used else "this model"
        console.notice(
            f"{backends[0]} attention does not support the soft-capping or the head size of {where}, so the slower "
            f"{' and '.join(slower)} attention runs there"
        )
    return uses, None


def choose_path(
    model: PreTrainedModel,
    layouts: Sequence[str],
    backends: tuple[str, ...],
    device: torch.device,
    longest: int,
    any_rank: Callable[[object], object],
    has_score_head: bool = False,
) -> ForwardPath:
    """The fastest path that passes the self-check, with a notice if it had to fall back.

    The model's recurrent layers must already follow trees. Apart from its attention setting, it is left as it is.
    `any_rank` shares each verdict, because near a tolerance the ranks could disagree, and would then hang.
    """
    check, name = _Check(model, device, has_score_head), type(model).__name__
    capped = getattr(check.text, "attn_logit_softcapping", None)  # The SDPA path of transformers ignores it.
    path = ForwardPath(
        "eager" if capped else check.text._attn_implementation,
        runs_examples_alone=_rope_depends_on_length(check.text, longest),
    )
    if path.runs_examples_alone:
        console.notice(
            "beyond its trained length, this model's RoPE scaling depends on the longest sequence in a "
            "batch, so each example runs alone"
        )
    with undisturbed(model, device):
        model.set_attn_implementation(path.own_attention)
        try:
            own, leaves = check.own_forward()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"{name} cannot train on text, as its own forward pass fails: {first_line(error)}"
            ) from None
        own, path = (
            None if any_rank(own is None) else own,
            replace(path, leaf_layers=leaves, logit_transform=check.transform),
        )
        reason = "its logits do not come from its last hidden state through a plain head"
        if own is not None and "packed" in layouts:
            # Ranks have different numbers of sequences, so a module that runs on each must not gather any weights.
            kinds = _leaky_kinds(check, any_rank) if leaves else ()
            uses, obstacle = _try_packing(check, own, backends, longest, kinds)
            reason = str(any_rank(obstacle) or "")
            if not reason:
                names = [*kinds, "sparse attention"] if unshared.selects_keys(model, longest) else kinds
                if names:
                    console.say(f"Computed for each sequence, without prefix sharing: {', '.join(names)}")
                return replace(
                    path,
                    backends=backends,
                    chunked_head=True,
                    unshared_kinds=kinds,
                    has_unshared_modules=bool(names),
                    attention_uses=tuple(dict.fromkeys(uses)),
                )
            model.set_attn_implementation(path.own_attention)
        if "padded" not in layouts:
            raise UserError(f"--layout packed: {name} fails the self-check: {reason}. Use --layout auto.")
        if not has_score_head and any_rank(not check.is_causal()):
            raise UserError(f"{name} cannot be trained, because a token's logits depend on later tokens or on padding.")
        if "packed" in layouts:
            console.notice(padding_notice(name, reason))
        return replace(path, chunked_head=own is not None and not any_rank(not check.head_splits(own)))
