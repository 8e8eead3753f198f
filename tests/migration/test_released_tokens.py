"""Each release's frozen rules give the tokens that the release itself gave.

Never change a line of released_tokens.jsonl. Each is a small model-written file with some options, and the digests of
the training and the eval examples that each release's own code made of it. If this test fails, move the old rule to
`migration.tokens`.
"""

import json
from pathlib import Path

import pytest

from tests.migration import tokenizers
from zerotune import console
from zerotune.data.corpus import tokenize_corpus
from zerotune.migration.records import as_recipe_was_read, upgraded
from zerotune.migration.tokens import pipeline_class
from zerotune.options.fields import OnResume
from zerotune.options.resolved import LoadingRules
from zerotune.settings import Settings, request, schema

HERE = Path(__file__).parent
CASES = [json.loads(line) for line in (HERE / "released_tokens.jsonl").read_text().splitlines()]
RUNS = {"ecbaaa1": "ecbaaa1/text", "ec0ed27": "ec0ed27/documents"}


def record_at_defaults(release):
    """A run of that release on documents, as it is read today."""
    file = HERE.parent / "checkpoint" / "fixtures" / RUNS[release] / "run" / "run.json"
    return upgraded(json.loads(file.read_text()))


@pytest.mark.parametrize("release", RUNS)
def test_a_release_gets_the_tokens_and_the_split_that_it_made(release, tmp_path):
    record = record_at_defaults(release)
    # These are that release's defaults, apart from the length that the fixture has changed.
    defaults = {name: record["options"][name] for name in schema.names_with(OnResume.SAME_DATA)} | {"max_length": 2048}
    named = {name: tokenizers.named(name) for name in tokenizers.NAMES}
    differing = []
    compared = 0
    for line, case in enumerate(CASES, 1):
        file = tmp_path / case["file"]
        file.write_bytes(case["content"].encode())
        source = {"dataset_name": f"{file}::{case['settings']}"}
        spec = Settings.of(defaults | {"seed": 42} | case["options"] | source).data_spec
        for name, expected in case["digests"].get(release, {}).items():
            with console.collecting_notices():
                corpus = tokenize_corpus(pipeline_class(record, spec)(spec, named[name], tmp_path / "cache"))
            compared += 1
            if corpus.digest(corpus.train)[:6] + corpus.digest(corpus.eval)[:4] != expected:
                differing.append((line, name))
    assert differing == [] and compared > 200


@pytest.mark.parametrize("release", RUNS)
def test_an_upgraded_record_leaves_nothing_that_affects_the_result_to_todays_defaults(release):
    record = record_at_defaults(release)
    free = schema.names_with(OnResume.FREE, OnResume.PER_START)
    assert schema.all_fields().keys() - schema.objective_fields().keys() - set(free) <= record["options"].keys()
    assert list(record["loading"]) == list(LoadingRules._fields)


def test_a_record_in_todays_form_gets_the_earlier_value_of_an_option_that_is_added_later():
    record = record_at_defaults("ec0ed27")
    assert upgraded(record) == record and record["options"]["chat_sequences"] == "per_turn"
    del record["options"]["chat_sequences"]
    assert upgraded(record)["options"]["chat_sequences"] == "whole"


@pytest.mark.parametrize(("given", "spelling"), [(None, "8"), (8.0, "8.0")])
def test_an_adapters_alpha_is_spelled_as_the_release_hashed_it(given, spelling):
    record = json.loads((HERE.parent / "checkpoint/fixtures/ec0ed27/documents/run/run.json").read_text())
    record["options"] |= {"lora_r": 4, "lora_alpha": given}
    assert json.dumps(Settings.recorded(upgraded(record)).model_spec.new_lora.alpha) == spelling


def test_a_stored_recipe_keeps_the_meaning_that_its_keys_had():
    record = record_at_defaults("ec0ed27")
    record["options"]["follow_trainer"] = True
    recipe = {"model_name_or_path": "m", "dataset_name": "d", "reward_funcs": "a.py:f", "use_peft": True}
    recipe |= {
        "reward_model_name_or_path": "r",
        "reward_weights": [1, 0],
        "shuffle_dataset": False,
        "lora_dropout": 0.1,
    }
    requested = request(recipe)
    kept = as_recipe_was_read(record, requested.given, requested.origins)
    assert requested.given.keys() - kept.keys() == {"reward_weights", "no_shuffle", "lora_dropout"}
    assert as_recipe_was_read(record | {"token_rules": None}, requested.given, requested.origins) == requested.given
