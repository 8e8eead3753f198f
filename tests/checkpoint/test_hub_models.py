"""A run on a model and a data set of a stand-in hub, which goes offline, fails and moves its branches."""

import os

import pytest

from tests.support import hub as hubs
from tests.support.ranks import Launch, words


def story(flags, files, folder):
    """All of it is one process, because the libraries read the hub's address once and take long to import."""
    with hubs.serving(folder) as hub:
        os.environ |= hub.environment
        import datasets
        import huggingface_hub
        from transformers import AutoModelForCausalLM, AutoTokenizer

        from zerotune import cli

        assert huggingface_hub.constants.ENDPOINT == hub.url == datasets.config.HF_ENDPOINT
        datasets.config.USE_PARQUET_EXPORT = False  # The data viewer is a server of its own.
        huggingface_hub.utils._http.time = type("NoWaiting", (), {"sleep": lambda _: None})

        def train(steps, **changes):
            cli.run(words(**flags | {"model_name": "me/model", "max_steps": steps} | changes))

        hub.commit("me/model", files)
        hub.commit("me/rows", {"README.md": b"rows", "train.jsonl": flags["dataset_name"].read_bytes()})
        AutoModelForCausalLM.from_pretrained("me/model"), AutoTokenizer.from_pretrained("me/model")
        huggingface_hub.constants.HF_HUB_OFFLINE = True
        train(1)
        huggingface_hub.constants.HF_HUB_OFFLINE = False
        print("--- moved")
        hub.commit(
            "me/model", files | {"chat_template.jinja": b"Be kind. " + files["chat_template.jinja"], "LICENSE": b""}
        )
        cli.run(["export", str(flags["output_dir"]), str(folder / "later")])
        train(2, dataset_name="me/rows")
        for steps, hub.failing_with in ((3, 429), (4, 503)):
            print("--- outage")
            train(steps, dataset_name="me/rows")


@pytest.fixture(scope="module")
def told(base, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("story")
    files = {file.name: file.read_bytes() for file in llama.iterdir()} | {
        "LICENSE": b"MIT",
        "preprocessor_config.json": b"{}",
    }
    flags = base | {"output_dir": folder / "run", "apply_chat_template": True}
    # With an endpoint in its environment, the process is a fresh one. It then puts its own stand-in's there.
    result = Launch(story, flags, files, folder, ranks=1, environment={"HF_ENDPOINT": "http://127.0.0.1:1"}).finish(300)
    assert result.statuses == [0], result.output
    return folder, result.output.split("--- ")


def test_an_offline_run_says_what_its_export_lacks_and_a_later_export_has_it(told):
    folder, (offline, *_) = told
    assert "may lack the processor and license files" in offline
    assert (folder / "later" / "LICENSE").read_text() == "MIT" and (
        folder / "later" / "preprocessor_config.json"
    ).exists()


def test_a_run_resumes_on_its_own_commit_after_the_branch_has_moved(told):
    folder, (_, moved, *_) = told
    assert "Resuming" in moved and "Be kind" not in (folder / "run" / "final" / "chat_template.jinja").read_text()


def test_a_run_resumes_while_the_hub_fails(told):
    for status, output in zip((429, 503), told[1][2:], strict=True):
        assert "Resuming" in output and f"the hub answers with status {status}" in output
