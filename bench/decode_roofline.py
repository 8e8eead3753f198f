"""Count the work of one decoding step on a GPU, and estimate its time, without a GPU and without the arithmetic.

The step is the sampler's own, in bf16 and with any adapter folded into the weights. Only the FlexAttention kernel is
not run: it counts as reading each row's pages once, also those that rows share.
"""

import argparse
import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn.attention.flex_attention import AuxOutput, BlockMask
from transformers import AutoModelForCausalLM, PreTrainedModel

from bench import costs, counter, synthetic
from bench.counter import Count, Counter
from bench.roofline import table_lines
from zerotune import console
from zerotune.attention import interface, paged
from zerotune.data.needs import Sampling
from zerotune.formats import Json
from zerotune.hardware import GPUS, Device, known_gpu
from zerotune.inference.paged_model import PAGE_SIZES, DecodingRow, DecodingState, PagedModel
from zerotune.inference.pages import RESERVED_PAGES


class DecodingCounter(Counter):
    """Whatever is outside the model belongs to drawing the tokens."""

    def __init__(self, gpu: Device) -> None:
        super().__init__(gpu, ranks=1)
        self.parts = ["drawing"]
        self._number: object = None

    def _record(self, operator: OpOverload, args: Any, kwargs: dict[str, Any], results: object) -> None:
        # `tensor[slice] = number` makes a tensor of the number too. But that stays on the host and is passed to `fill_`
        # by value, so the wait that was counted for its copy is taken back.
        if operator is torch.ops.aten.lift_fresh.default:
            self._number = results
        elif operator is torch.ops.aten.fill_.Tensor and args[1] is self._number:
            self.counts[self._part(), counter.OTHER].synchronizations -= 1
            self._number = None
        super()._record(operator, args, kwargs, results)

    def _flex(
        self, query: Tensor, keys: Tensor, values: Tensor, block_mask: BlockMask, **_: object
    ) -> tuple[Tensor, AuxOutput]:
        """Inductor makes two kernels: one attends to each split of the keys in fp32, and one merges the splits."""
        rows, key_heads, group, key_size = query.shape
        value_size = values.shape[-1]
        output = query.new_empty(rows, key_heads, group, value_size)
        lse = query.new_empty(rows, key_heads, group, dtype=torch.float32)
        if self.is_recording:
            with patch.object(self, "is_recording", False):
                slots = int(block_mask.kv_num_blocks.sum()) * block_mask.BLOCK_SIZE[1]
            elements = slots * key_heads * (key_size + value_size)
            partial_bytes = 4 * output.numel()
            size = elements * keys.element_size() + costs.size_of(query) + partial_bytes
            self._add(counter.ATTENTION, size, 2.0 * group * elements, counter.ATTENTION_SHARE * (self.gpu.flops or 1))
            self._add(counter.ATTENTION, partial_bytes + costs.size_of(output, lse))
        return output, AuxOutput(lse=lse)

    @contextlib.contextmanager
    def following(self, model: PreTrainedModel) -> Iterator[None]:
        """Label the model's parts, and run it without computing."""
        self._label(model, "embedding and last norm")
        self._label(model.get_output_embeddings(), "LM head")
        self._label_layers(model)
        with patch.object(paged, "flex_attention", self._flex), torch.no_grad(), self:
            yield

    def step(self, model: PagedModel, state: DecodingState) -> None:
        """Count a step. The one before it allocates the cache."""
        model.step(state, "flex", model.pool.pages)
        with self._counting((Tensor, "numpy"), (torch.cuda, "synchronize")):
            model.step(state, "flex", model.pool.pages)


def empty_model(name: str) -> PreTrainedModel:
    """Its weights are never written, so they take no memory."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(synthetic.config_of(name), dtype=torch.bfloat16)
    return model.to_empty(device="cpu").eval()


def count_step(model: PreTrainedModel, gpu: Device, rows: int, context: int, sampling: Sampling) -> Json:
    """The work of a step in which each row attends to `context` tokens."""
    model.set_attn_implementation(interface.NAME)
    with patch.dict(PAGE_SIZES, cpu=PAGE_SIZES["cuda"]):
        paged_model = PagedModel(model, (), "flex", sampling)
    width = math.ceil(context / paged_model.pool.page_size)
    paged_model.grow(RESERVED_PAGES + rows * width)
    batch = []
    for row in range(rows):
        first_page = RESERVED_PAGES + row * width
        pages = list(range(first_page, first_page + width))
        batch.append(DecodingRow(token=0, position=context - 2, seed=row, sampled=0, pages=pages))
    state = DecodingState.of(batch, rows, paged_model.pool.pages)

    mode = DecodingCounter(gpu)
    with mode.following(model):
        mode.step(paged_model, state)
    total = sum(mode.counts.values(), Count())
    counts = [{"part": part, "kind": kind, **asdict(count)} for (part, kind), count in mode.counts.items()]
    return {
        "rows": sorted(counts, key=lambda count: -count["seconds"]),
        "total": asdict(total),
        "seconds": total.seconds,
        "tokens_per_second": rows / total.seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model_name", default="8b", help="a hub id, a folder or a shape of bench/synthetic.py")
    parser.add_argument("--rows", type=int, default=256, help="sequences in the batch")
    parser.add_argument("--context", type=int, default=1024, help="tokens that each row attends to")
    parser.add_argument("--top_p", type=float, default=1.0, help="1 turns it off")
    parser.add_argument("--top_k", type=int, default=0, help="0 turns it off")
    parser.add_argument("--gpu", default="h100", choices=[gpu.name for gpu in GPUS], help="for its rated speeds")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parsed = parser.parse_args()
    if parsed.rows < 1 or parsed.context < 2:
        parser.error("--rows must be at least 1, and --context at least 2")
    console.quiet_libraries()
    gpu = known_gpu(parsed.gpu)
    assert gpu is not None
    sampling = Sampling(1, 1, top_p=parsed.top_p, top_k=parsed.top_k)
    result = count_step(empty_model(parsed.model_name), gpu, parsed.rows, parsed.context, sampling)
    if parsed.json:
        print(json.dumps(result))
        return
    print(f"One decoding step on one {gpu.name}, with {parsed.rows} rows of {parsed.context:,} tokens.\n")
    print(*table_lines(result), sep="\n")
    print(f"\nEstimated: {result['tokens_per_second']:,.0f} tokens per second.")


if __name__ == "__main__":
    main()
