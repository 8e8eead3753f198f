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
from zerotune.model.rope.dynamic import depends_on_length
from zerotune.model.structure.skeleton import body, decoder_layers, layer_configs, recurrent_modules
from zerotune.model.vision.check import ImageCheck
from zerotune.model.vision.reader import ImageReader
from zerotune.packing.batch import Batch, collate
from zerotune.packing.scan import SHORTEST_NODE

STATE_OUTSIDE_ATTENTION = "state passes from one example to the next outside attention"

_PROBE_PREFIX_TOKENS = 9
_CAUSAL_CHECK_TOKENS = 5
_LOGIT_TOLERANCE = 0.02


def probe(vocabulary: int, prefix: int = _PROBE_PREFIX_TOKENS) -> list[Example]:
    """A single answer, and a tree with a pair and two more answers. Its prefixes take both routes of the schedule."""
    random = np.random.RandomState(0)

    def ids(count: int) -> Ids:
        # Special tokens are usually at either end of the vocabulary, so the ids keep away from both.
        return random.randint(vocabulary // 8, vocabulary // 2, count).astype(np.int32)

    system = ids(prefix)
    question = ids(2)
    prompt = np.concatenate([system, question])
    single = Example.of(ids(3), ids(4))
    single.sequences[0].input_ids[0] = vocabulary // 2  # No other sequence can start with this, so there are two trees.
    pair = Example.of(prompt, ids(3), ids(2))
    first_answer = Example.of(system, ids(2))
    second_answer = Example.of(system, ids(2))
    return [single, pair, first_answer, second_answer]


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
    _require_limits_outside_mask(model, uses, longest)
    return hidden, uses


def _require_limits_outside_mask(model: PreTrainedModel, uses: Sequence[AttentionUse], longest: int) -> None:
    """Packed attention does not read transformers' mask, so a chunk size or window must reach it in another way."""
    text = model.config.get_text_config()
    layer_types = getattr(text, "layer_types", None)  # Without these, a limit counts for every layer.

    chunk = getattr(text, "attention_chunk_size", None)
    has_chunked_layers = not layer_types or "chunked_attention" in layer_types
    if has_chunked_layers and chunk and chunk < longest and not any(use.variant.chunk for use in uses):
        raise Unsupported("its attention's chunks are only in the mask")

    windows = [getattr(config, "sliding_window", None) for config in layer_configs(model)]
    window = min(filter(None, windows), default=None)
    has_sliding_layers = not layer_types or "sliding_attention" in layer_types
    if has_sliding_layers and window and window < longest and not any(use.variant.window for use in uses):
        raise Unsupported("its sliding window is only in the mask")


def raised_when_packed(error: Exception) -> str:
    """An exception, as the reason why a model cannot be packed."""
    return f"a packed row makes it raise {type(error).__name__}: {first_line(error)}"


def padding_notice(class_name: str, reason: str) -> str:
    """The notice that a model cannot be packed."""
    return f"{class_name} falls back to the slower padded path (--layout padded), because {reason}"


def _share_parameters(layers: Sequence[nn.Module]) -> bool:
    ids: list[int] = []
    for layer in layers:
        ids.extend(map(id, layer.parameters()))
    return len(ids) != len(set(ids))


def _first_output_row(result: object) -> Tensor:
    """[tokens, ...]: the only row of a module's first output, whether or not the module returns others with it."""
    return tree_leaves(result)[0][0]


class _Check:
    """The probe as a packed and as a padded batch, and the comparisons that run on them."""

    def __init__(self, model: PreTrainedModel, device: torch.device, has_score_head: bool) -> None:
        self.model = model
        self.has_score_head = has_score_head
        self.text = model.config.get_text_config()
        prefix = _PROBE_PREFIX_TOKENS
        if recurrent_modules(model):
            prefix = SHORTEST_NODE + 1  # A scan hands its state on only after a longer prefix.
        examples = probe(self.text.vocab_size, prefix)
        pad_id = getattr(self.text, "pad_token_id", None)
        self.packed = collate(examples, "tree", pad_id).to(device)
        self.padded = collate(examples, "padded", pad_id).to(device)
        self.transform = LogitTransform()
        self.second_tree_start = next(branch.start for branch in self.packed.branches[1:] if branch.depth == 0)
        if has_score_head:
            self.head = getattr(model, "score", None)
        else:
            self.head = model.get_output_embeddings()

    def own_forward(self) -> tuple[Tensor | None, bool]:
        """Run the model's own forward. Returns the head's input, and whether the layers can be ZeRO-3 leaves.

        The input is None if the model does something unknown to its logits.
        """
        seen: dict[str, Tensor] = {}
        calls_fit_leaf: list[bool] = []

        def swap_logits(_: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
            seen["hidden"] = inputs[0]
            seen["logits"] = LogitTransform.probe(logits)
            return seen["logits"].clone()  # The model may change its logits in place.

        def note_call(_: nn.Module, args: tuple[object, ...], output: object) -> None:
            # A leaf's gradients are reduced in a backward hook, which PyTorch runs only for such inputs and outputs.
            takes_tensor = bool(args) and isinstance(args[0], Tensor)
            calls_fit_leaf.append(takes_tensor and isinstance(output, Tensor | tuple))

        layers = decoder_layers(self.model)
        with contextlib.ExitStack() as hooks:
            if self.head is not None:
                hooks.enter_context(self.head.register_forward_hook(swap_logits))
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(note_call))
            logits = self.model(
                input_ids=self.padded.input_ids, attention_mask=self.padded.attention_mask, use_cache=False
            ).logits
        is_one_call_per_layer = len(calls_fit_leaf) == len(layers)
        leaf_layers = is_one_call_per_layer and all(calls_fit_leaf) and not _share_parameters(layers)
        if not seen or seen["hidden"].dim() != 3 or not (self.has_score_head or ChunkedLMHead.fits(self.head)):
            return None, leaf_layers
        if not self._explains_logits(seen["logits"], logits):
            return None, leaf_layers
        return seen["hidden"], leaf_layers

    def _explains_logits(self, head_output: Tensor, logits: Tensor) -> bool:
        """Whether zerotune would make the model's logits of this head output. It records any scale or cap."""
        if self.has_score_head:
            expected = head_output.flatten(0, 1)[self.padded.score_slots]
        else:
            self.transform = LogitTransform.measured(logits)
            expected = self.transform.apply_(head_output)
        if expected.shape != logits.shape:
            return False
        return torch.allclose(expected.float(), logits.float(), rtol=_LOGIT_TOLERANCE, atol=_LOGIT_TOLERANCE)

    def is_causal(self) -> bool:
        """Whether the start of a padded row has the same logits without what comes after it."""
        ids = self.padded.input_ids
        whole = self.model(input_ids=ids, attention_mask=self.padded.attention_mask, use_cache=False).logits
        start_alone = self.model(input_ids=ids[:1, :_CAUSAL_CHECK_TOKENS], use_cache=False).logits
        return close(start_alone, whole[:1, :_CAUSAL_CHECK_TOKENS])

    def _agrees(self, hidden: Tensor, batch: Batch, head_input: Tensor) -> bool:
        # The layouts put a token in different slots. `groups.slots` lists them in the same order for both.
        assert batch.groups is not None and self.padded.groups is not None
        actual = hidden.flatten(0, 1)[batch.groups.slots]
        expected = head_input.flatten(0, 1)[self.padded.groups.slots]
        return close(actual, expected)

    def head_splits(self, head_input: Tensor) -> bool:
        """Whether the model without its head returns what the head gets in the model's own forward."""
        outputs = body(self.model)(
            input_ids=self.padded.input_ids, attention_mask=self.padded.attention_mask, use_cache=False
        )
        if not hasattr(outputs, "last_hidden_state"):
            return False
        return self._agrees(outputs.last_hidden_state, self.padded, head_input)

    def leaky_kinds(self) -> set[str]:
        """The classes of the recurrent modules that do not follow the tree, judging by the first of each."""
        leaky = set()

        def compare(kind: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
            expected = unshared.by_sequence(forward, *args, **kwargs)
            try:
                if self._leaks(expected, forward, args, kwargs):
                    leaky.add(kind)
            except (TypeError, KeyError, ValueError):  # It calls the wrapped functions in another way.
                leaky.add(kind)
            return expected  # The later layers then get correct inputs, even if this one leaks.

        with contextlib.ExitStack() as stack:
            checked = set[str]()
            for module in recurrent_modules(self.model):
                kind = type(module).__name__
                if kind in checked:
                    stack.enter_context(patches.forward_wrapped(module, unshared.by_sequence))
                else:
                    stack.enter_context(patches.forward_wrapped(module, functools.partial(compare, kind)))
                    checked.add(kind)
            if checked:
                self.model.set_attn_implementation(interface.NAME)
                run_packed(self.model, self.packed, ["eager"])
        return leaky

    def _leaks(
        self, expected: object, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        """Whether a module, run on the packed row, passes state between the trees or differs from `expected`."""

        def poison_activations(value: Tensor) -> Tensor:
            if value.is_floating_point() and value.shape[:2] == self.packed.input_ids.shape:
                return self._poisoned(value)
            return value

        poisoned_args, poisoned_kwargs = tree_map_only(Tensor, poison_activations, (args, kwargs))
        clean = forward(*args, **kwargs)
        poisoned = forward(*poisoned_args, **poisoned_kwargs)
        if _first_output_row(poisoned)[self.second_tree_start :].isnan().any():
            return True
        # Each token is compared on its own, so that one wrong token cannot hide among the others.
        return not all(map(close, _first_output_row(clean), _first_output_row(expected)))

    def _poisoned(self, hidden: Tensor) -> Tensor:
        """NaN in the first tree reaches whatever depends on it, however faintly and in any precision."""
        first_tree = torch.arange(self.second_tree_start, device=hidden.device)
        return hidden.index_fill(1, first_tree, torch.nan)

    def packs(self, head_input: Tensor, backends: Sequence[str], longest: int) -> list[AttentionUse]:
        """What the layers ask of attention. Raises Unsupported, with the reason, if the model cannot be packed."""

        def poison_output(_module: nn.Module, _inputs: object, embeddings: Tensor) -> Tensor:
            return self._poisoned(embeddings)

        hidden, uses = try_packed(self.model, self.packed, backends, longest)
        with self.model.get_input_embeddings().register_forward_hook(poison_output):
            poisoned_hidden, _ = run_packed(self.model, self.packed, ["eager"])  # [1, tokens, hidden]
        if poisoned_hidden[0, self.second_tree_start :].isnan().any():
            raise Unsupported(STATE_OUTSIDE_ATTENTION)
        if not self._agrees(hidden, self.packed, head_input):
            raise Unsupported("its packed output differs from its own")
        return uses


def _reason(error: Exception) -> str:
    if is_out_of_memory(error):
        raise error
    if isinstance(error, Unsupported):
        return str(error)
    return raised_when_packed(error)


def _run_own_forward(check: _Check) -> tuple[Tensor | None, bool]:
    """`check.own_forward`, with any failure but a lack of memory turned into an error for the user."""
    try:
        return check.own_forward()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        name = type(check.model).__name__
        raise UserError(f"{name} cannot train on text, as its own forward pass fails: {first_line(error)}") from None


def _own_forward_on_images(model: PreTrainedModel, images: ImageReader) -> ImageCheck:
    try:
        check = ImageCheck(model, images)
        check.run_own_forward()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        name = type(model).__name__
        raise UserError(f"{name} cannot train on images, as its own forward pass fails: {first_line(error)}") from None
    return check


def _leaky_kinds(check: _Check, any_rank: Callable[[object], Any]) -> tuple[str, ...]:
    """The classes of the recurrent modules that cannot follow a tree."""
    leaky: set[str] = set()
    with contextlib.suppress(Exception):  # The next check meets the same error, and reports it.
        leaky = check.leaky_kinds()
    # All ranks must wrap the same modules, so this collective gives them one verdict.
    return tuple(sorted(any_rank(leaky) or ()))


def _try_packing(
    check: _Check,
    head_input: Tensor,
    backends: Sequence[str],
    longest: int,
    unshared_kinds: Sequence[str],
    packs_images: Callable[[], bool],
) -> tuple[Sequence[AttentionUse], str | None]:
    """What the layers ask of attention, or else the reason why the model cannot be packed."""
    try:
        with contextlib.ExitStack() as stack:
            for module in recurrent_modules(check.model):
                if type(module).__name__ in unshared_kinds:
                    stack.enter_context(patches.forward_wrapped(module, unshared.by_sequence))
            uses = check.packs(head_input, backends, longest)
            if not packs_images():
                raise Unsupported("its packed output on images differs from its own")
    except Exception as error:
        return (), _reason(error)
    used = {use.backend for use in uses}
    slower = sorted(used - {backends[0]})
    if slower:
        where = "some layers" if backends[0] in used else "this model"
        console.notice(
            f"{backends[0]} attention does not support the soft-capping or the head size of {where}, so the slower "
            f"{' and '.join(slower)} attention runs there"
        )
    return uses, None


def _padded_path(text: PreTrainedConfig, longest: int) -> ForwardPath:
    """The path to start from, which the checks then improve on."""
    attention = text._attn_implementation
    if getattr(text, "attn_logit_softcapping", None):
        attention = "eager"  # The SDPA path of transformers ignores the cap.
    runs_examples_alone = depends_on_length(text, longest)
    if runs_examples_alone:
        console.notice(
            "beyond its trained length, this model's RoPE scaling depends on the longest sequence in a "
            "batch, so each example runs alone"
        )
    return ForwardPath(attention, runs_examples_alone=runs_examples_alone)


def _packed_path(
    path: ForwardPath,
    backends: tuple[str, ...],
    uses: Sequence[AttentionUse],
    unshared_kinds: tuple[str, ...],
    has_sparse_attention: bool,
) -> ForwardPath:
    """The path of a model that has passed the check on a packed row. It says which modules share no prefixes."""
    unshared_names = list(unshared_kinds)
    if has_sparse_attention:
        unshared_names.append("sparse attention")
    if unshared_names:
        console.say(f"Computed for each sequence, without prefix sharing: {', '.join(unshared_names)}")
    return replace(
        path,
        backends=backends,
        chunked_head=True,
        unshared_kinds=unshared_kinds,
        has_unshared_modules=bool(unshared_names),
        attention_uses=tuple(dict.fromkeys(uses)),
    )


def choose_path(
    model: PreTrainedModel,
    layouts: Sequence[str],
    backends: tuple[str, ...],
    device: torch.device,
    longest: int,
    any_rank: Callable[[object], object],
    has_score_head: bool = False,
    images: ImageReader | None = None,
) -> ForwardPath:
    """The fastest path that passes the self-check, with a notice if it had to fall back.

    The model's recurrent layers must already follow trees. Apart from its attention setting, it is left as it is.
    `any_rank` shares each verdict, because near a tolerance the ranks could disagree, and would then hang.
    """
    check = _Check(model, device, has_score_head)
    name = type(model).__name__
    path = _padded_path(check.text, longest)
    with undisturbed(model, device):
        model.set_attn_implementation(path.own_attention)
        head_input, leaf_layers = _run_own_forward(check)
        # The checks below gather weights, so all ranks must agree on which of them to run.
        if any_rank(head_input is None):
            head_input = None
        path = replace(path, leaf_layers=leaf_layers, logit_transform=check.transform)

        image_check = _own_forward_on_images(model, images) if images else None
        if image_check:
            path = replace(path, two_way_layers=frozenset(image_check.two_way_layers))

        def packs_images() -> bool:
            return image_check is None or image_check.agrees(path, backends)

        reason = "its logits do not come from its last hidden state through a plain head"
        if head_input is not None and "packed" in layouts:
            # Ranks have different numbers of sequences, so a module that runs on each must not gather any weights.
            unshared_kinds = _leaky_kinds(check, any_rank) if leaf_layers else ()
            uses, obstacle = _try_packing(check, head_input, backends, longest, unshared_kinds, packs_images)
            # An obstacle on any one rank makes all of them fall back.
            reason = str(any_rank(obstacle) or "")
            if not reason:
                return _packed_path(path, backends, uses, unshared_kinds, unshared.selects_keys(model, longest))
            model.set_attn_implementation(path.own_attention)

        if "padded" not in layouts:
            raise UserError(f"--layout packed: {name} fails the self-check: {reason}. Use --layout auto.")
        # A rank that raised alone would leave the others waiting.
        if not has_score_head and any_rank(not check.is_causal()):
            raise UserError(f"{name} cannot be trained, because a token's logits depend on later tokens or on padding.")
        if image_check and any_rank(not image_check.agrees(path, backends=())):
            raise UserError(f"{name} cannot be trained on images: a padded batch of them differs from its own output.")
        if "packed" in layouts:
            console.notice(padding_notice(name, reason))
        # The head is a module of its own to ZeRO-3 if it is chunked, so the ranks must agree on that too.
        chunked_head = head_input is not None and not any_rank(not check.head_splits(head_input))
        return replace(path, chunked_head=chunked_head)
