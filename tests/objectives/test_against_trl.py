"""Each loss that TRL also has equals TRL's own result, with a reference that differs from the model."""

import pytest
from datasets import Dataset
from transformers import AutoTokenizer

from tests.support import plain, tiny
from tests.support.ranks import column, train

trl = pytest.importorskip("trl")

PAIRS = tiny.rows("pair", 11)[:5]


@pytest.fixture(scope="module")
def reference(llama, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("reference"), tiny.model()
    for near, far in zip(model.parameters(), tiny.model(seed=1).parameters(), strict=True):
        near.data.lerp_(far, 0.1)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def trl_loss(trainer, config, llama, reference, rows, tmp_path, **arguments):
    arguments = config(
        tmp_path / "trl",
        use_cpu=True,
        bf16=False,
        report_to=[],
        per_device_eval_batch_size=5,
        per_device_train_batch_size=5,
        **arguments,
    )
    data, tokenizer = Dataset.from_list(rows), AutoTokenizer.from_pretrained(llama)
    made = trainer(
        plain.load(llama),
        plain.load(reference),
        args=arguments,
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
    )
    return made.evaluate()["eval_loss"]


@pytest.mark.parametrize("loss", ["sigmoid", "ipo", "hinge", "robust", "apo_zero", "apo_down"])
def test_pair_loss(flags, files, llama, reference, tmp_path, loss):
    smoothing = 0.2 if loss == "robust" else 0.0
    train(
        1,
        **flags
        | {
            "dataset_name": files["pair"],
            "ref_model": reference,
            "loss": loss,
            "beta": 0.7,
            "label_smoothing": smoothing,
            "max_steps": 1,
        },
    )
    theirs = trl_loss(
        trl.DPOTrainer,
        trl.DPOConfig,
        llama,
        reference,
        PAIRS,
        tmp_path,
        loss_type=[loss],
        beta=0.7,
        label_smoothing=smoothing,
    )
    assert column(flags["output_dir"], "loss")[0] == pytest.approx(theirs, abs=1e-5)


def test_kto_without_a_baseline(flags, files, llama, reference, tmp_path):
    """TRL calls this apo_zero_unpaired. Its baseline pairs rows by their place in a batch, so it cannot be compared."""
    changes = {
        "dataset_name": files["labelled"],
        "ref_model": reference,
        "kto_zero_baseline": True,
        "undesirable_weight": 1.5,
        "max_steps": 1,
    }
    train(1, **flags | changes)
    rows = tiny.rows("labelled", 11)[:5]
    theirs = trl_loss(
        trl.KTOTrainer,
        trl.KTOConfig,
        llama,
        reference,
        rows,
        tmp_path,
        loss_type="apo_zero_unpaired",
        undesirable_weight=1.5,
    )
    assert column(flags["output_dir"], "loss")[0] == pytest.approx(theirs, abs=1e-5)
