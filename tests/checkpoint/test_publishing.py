"""The model card of an export, and its upload to a stand-in for the hub."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard

from tests.support import hub as hubs
from tests.support import tiny
from tests.support.ranks import Launch, column, command, train, words, zerotune


@pytest.fixture
def hub(tmp_path):
    with hubs.serving(tmp_path) as hub:
        yield hub


def with_token(hub, token=hubs.TOKEN):
    return hub.environment | {"HF_TOKEN": token}


def content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_card_has_the_data_the_settings_and_the_results(flags, tmp_path):
    data = tiny.write_jsonl(tmp_path / "<b>my|`chats`.jsonl", tiny.rows("single", 11))
    train(1, **flags | {"dataset_name": data, "eval_fraction": 0.2, "lora_r": 2})
    card = ModelCard.load(flags["output_dir"] / "final" / "README.md")
    assert card.data.library_name == "peft" and card.data.tags == ["zerotune", "sft", "lora"]
    first, last = column(flags["output_dir"], "eval_loss")
    assert f"| `eval_loss` | {first:.4f} | {last:.4f} |" in card.text
    assert "| learning_rate | `0.001` |" in card.text and "| lora_r | `2` |" in card.text
    assert r"- `<b>my\|'chats'.jsonl`" in card.text and str(tmp_path.parent) not in str(card)


@pytest.mark.slow
def test_a_run_is_uploaded_and_a_later_export_replaces_its_weights(flags, hub):
    run = flags["output_dir"]
    train(1, **flags, lora_r=2, push_to_hub="mine", environment=with_token(hub))
    assert hub.files("me/mine").keys() == content(run / "final").keys()
    assert not [name for name, data in hub.files("me/mine").items() if str(flags["model_name"].parent).encode() in data]
    assert (
        json.loads(hub.files("me/mine")["adapter_config.json"])["base_model_name_or_path"] == flags["model_name"].name
    )
    assert hub.created["me/mine"].get("private") or hub.created["me/mine"]["visibility"] == "private"

    zerotune("export", run, merge=True, push_to_hub="me/mine", environment=with_token(hub))
    assert {name for name in hub.files("me/mine") if "safetensors" in name or "adapter" in name} == {
        "model.safetensors"
    }


@pytest.mark.slow
def test_an_upload_to_a_branch_leaves_main_alone(flags, hub):
    train(1, **flags, push_to_hub="mine", hub_model_revision="v1", environment=with_token(hub))
    assert "model.safetensors" in hub.repositories["me/mine"]["v1"][1] and not hub.files("me/mine")


@pytest.mark.slow
def test_a_failed_upload_costs_a_notice_and_the_same_command_tries_again_without_checkpoints(flags, hub):
    output = train(1, **flags, push_to_hub="me/mine", environment=with_token(hub, "hf_expired"))
    assert "The run itself is complete" in output and "hf_expired" not in output and not hub.repositories
    shutil.rmtree(flags["output_dir"] / "step_4")
    train(1, **flags, push_to_hub="me/mine", environment=with_token(hub))
    assert hub.files("me/mine") == content(flags["output_dir"] / "final")


def upload_each(folder):
    from zerotune import ZerotuneError
    from zerotune.checkpoint import upload

    for name in ("others", "replaced", "shadowing"):
        try:
            upload.push(folder, f"me/{name}")
        except ZerotuneError as error:
            print(error)


def test_an_upload_deletes_only_what_zerotune_uploaded(finished, hub, tmp_path):
    zerotune("export", finished, shards := tmp_path / "shards", shard_gib=5e-5)
    earlier = content(finished / "final")
    others = dict.fromkeys(
        ("models/v1/model.safetensors", "model_v1.safetensors", "model-00001-of-00009.safetensors"), b"a"
    )
    hub.commit("me/others", earlier | others)
    hub.commit("me/replaced", replaced := earlier | {"model.safetensors": earlier["model.safetensors"][::-1]})
    hub.commit("me/shadowing", shadowing := {"model.safetensors": b"theirs"})
    output = Launch(upload_each, shards, ranks=1, environment=with_token(hub)).finish().output
    assert "previous upload's model.safetensors" in output, output
    assert hub.files("me/others") == content(shards) | others
    assert (hub.files("me/replaced"), hub.files("me/shadowing")) == (replaced, shadowing)
    assert output.count("that zerotune did not upload") == 2


@pytest.mark.slow
def test_a_signal_ends_an_upload_that_has_stalled(finished, flags, hub):
    hub.stalls = True
    launch = Launch(command, words(**flags, push_to_hub="me/mine"), ranks=1, environment=with_token(hub))
    assert launch.wait_for(hub.is_stalling.is_set)
    launch.processes[0].terminate()
    result = launch.finish(20)
    assert result.statuses == [75] and "Uploading" in result.output and "during the upload" in result.output
