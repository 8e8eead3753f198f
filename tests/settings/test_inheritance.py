"""What a command takes from the record of the run that it continues."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zerotune.options.fields import OnResume
from zerotune.settings import request, schema
from zerotune.settings.inheritance import continuing

INPUTS = {"model_name": "m", "dataset_name": "d", "output_dir": "out"}
FIRST = INPUTS | {
    "objective": "dpo",
    "loss": "simpo",
    "lora_r": 4,
    "seed": 3,
    "eval_rows": 7,
    "learning_rate": 0.5,
    "max_steps": 10,
    "num_train_epochs": 2,
    "model_revision": "v1",
    "checkpoint_steps": 5,
}


def resumed(first, second, step=0):
    settings = request(first).settings()
    record = {"options": settings.as_json(), "given": sorted(settings.given)}
    return continuing(request(second), record, step).checked().values


@given(st.sets(st.sampled_from(sorted(FIRST))))
def test_any_part_of_the_first_command_gives_the_same_options(repeated):
    second = {name: FIRST[name] for name in (*repeated, "output_dir")}
    assert resumed(FIRST, second) == request(FIRST).checked().values


@pytest.mark.parametrize(
    ("change", "name", "expected"),
    [
        ({"num_train_epochs": 5}, "max_steps", -1),
        ({"eval_fraction": 0.2}, "eval_rows", None),
        ({"model_name": "other"}, "model_revision", None),
        ({"load_lora_from": "adapter"}, "lora_r", 0),
        ({"objective": "kto"}, "beta", 0.1),
    ],
)
def test_a_new_value_is_not_undone_by_a_recorded_one(change, name, expected):
    assert resumed(FIRST, INPUTS | change)[name] == expected


def test_a_finished_trial_trains_on_when_its_command_drops_max_steps():
    assert resumed(FIRST, INPUTS, step=10)["max_steps"] == -1
    assert resumed(FIRST, INPUTS, step=9)["max_steps"] == 10
    assert resumed(FIRST, {"output_dir": "out"}, step=10)["max_steps"] == 10


def test_trust_uploads_and_one_time_actions_are_never_inherited():
    once = {"trust_remote_code": True, "push_to_hub": "a/b", "override_checkpoints": True, "allow_changed_data": True}
    assert once.keys() <= set(schema.names_with(OnResume.PER_START))
    assert not any(resumed(FIRST | once, INPUTS)[name] for name in once)
