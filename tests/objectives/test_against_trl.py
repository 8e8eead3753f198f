"""Each objective that TRL also has gives TRL's losses, gradient norms and weights.

The optimizer is plain SGD without clipping, so that the change in the weights is the gradient itself. The reference
model differs from the one that trains, so that no log-ratio starts at 0.
"""

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer

from tests.support import plain, tiny
from tests.support.ranks import train

trl = pytest.importorskip("trl")
STEPS, LEARNING_RATE = 2, 0.01
ROWS = 11  # Each step takes all of them, so it does not matter how TRL shuffles.


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("reference"), tiny.model()
    for near, far in zip(model.parameters(), tiny.model(seed=1).parameters(), strict=True):
        near.data.lerp_(far, 0.1)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def compare(flags, files, llama, reference, config, tmp_path):
    def compare(kind, ours, trainer, arguments, **theirs):
        sgd = {"deepspeed_config": config(optimizer={"type": "SGD"}), "max_grad_norm": 0, "weight_decay": 0}
        with_reference = {} if kind == "single" else {"ref_model": reference}
        shared = {"max_steps": STEPS, "learning_rate": LEARNING_RATE}
        train(1, **flags | sgd | shared | with_reference | ours | {"dataset_name": files[kind], "batch_size": ROWS})

        settings = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "logging_steps": 1}
        settings |= {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 1e9}
        settings |= {"per_device_train_batch_size": ROWS}
        made = trainer(
            *(plain.load(folder) for folder in (llama, *with_reference.values())),
            args=arguments(tmp_path / "trl", **shared, **settings, **theirs),
            train_dataset=Dataset.from_list(tiny.rows(kind, ROWS)),
            processing_class=AutoTokenizer.from_pretrained(llama),
        )
        made.train()
        steps = [line for line in made.state.log_history if "loss" in line]
        plain.assert_same_steps(flags["output_dir"], [[line[key] for line in steps] for key in ("loss", "grad_norm")])

        start = plain.load(llama).state_dict()
        changes = (
            {name: torch.sub(weights[name], start[name]) for name in start}
            for weights in (plain.load(flags["output_dir"] / "final").state_dict(), made.model.state_dict())
        )
        plain.assert_same_weights(*changes, tolerance=2e-3)

    return compare


def test_sft(compare):
    compare("single", {}, trl.SFTTrainer, trl.SFTConfig)


@pytest.mark.parametrize("loss", ["sigmoid", "ipo", "hinge", "robust", "apo_zero", "apo_down"])
def test_pair_loss(compare, loss):
    options = {"beta": 0.7, "label_smoothing": 0.2 if loss == "robust" else 0.0}
    compare("pair", options | {"loss": loss}, trl.DPOTrainer, trl.DPOConfig, loss_type=[loss], **options)


def test_kto_without_a_baseline(compare):
    """TRL calls this apo_zero_unpaired. Its baseline pairs rows by their place in a batch, so it cannot be compared."""
    options = {"undesirable_weight": 1.5}
    ours = options | {"kto_zero_baseline": True}
    compare("labelled", ours, trl.KTOTrainer, trl.KTOConfig, loss_type="apo_zero_unpaired", **options)
