"""Data sets and weights from a stand-in hub. The libraries read the hub's address once, so each case is a process."""

import io
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import hub as stand_in
from tests.support import tiny
from tests.support.ranks import column, free_port, words

# The data viewer is a server of its own, which the stand-in lacks.
PRELUDE = "import datasets; datasets.config.USE_PARQUET_EXPORT = False\n"
READ = """
import json, sys
from tests.support import tiny
from zerotune import UserError
from zerotune.data.corpus import load_corpus
from zerotune.settings import Settings

tokenizer = tiny.tokenizer()
for line in sys.stdin:
    try:
        corpus = load_corpus(Settings.of({"eval_fraction": 0} | json.loads(line)).data_spec, tokenizer)
        prompts = (one.sequences[0].input_ids[: one.prompt_length] for one in corpus.examples(corpus.train))
        texts = [tokenizer.decode(prompt).strip() for prompt in prompts]
    except UserError as error:
        texts = str(error)
    print(json.dumps(texts), flush=True)
"""


@pytest.fixture
def hub(tmp_path):
    with stand_in.serving(tmp_path) as server:
        yield server


def start(code, environment, *arguments):
    line, pipes = (
        [sys.executable, "-c", PRELUDE + code, *arguments],
        dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
    )
    return subprocess.Popen(line, env=os.environ | environment, text=True, **pipes)


def prompts(reader, source, **options):
    print(json.dumps({"dataset_name": [source], **options}), file=reader.stdin, flush=True)
    return json.loads(reader.stdout.readline())


def shards(**splits):
    """A file for each prompt."""
    return {"README.md": b"A data set."} | {
        f"data/{split}-{index:05}-of-{len(texts):05}.jsonl": json.dumps(
            {"prompt": f"{text}\n", "completion": "a"}
        ).encode()
        for split, texts in splits.items()
        for index, text in enumerate(texts)
    }


@pytest.mark.slow
def test_only_what_is_read_is_downloaded_and_a_revision_is_pinned(hub):
    hub.commit("us/chats", shards(train=["cat", "dog", "bird", "red"], test=["one"], extra=["two"]), tag="v1")
    with start(READ, hub.environment) as reader:
        assert prompts(reader, "us/chats::limit=1") == ["cat"]
        assert hub.downloads(".jsonl") == ["data/train-00000-of-00004.jsonl"]
        assert prompts(reader, "us/chats::limit=4") == prompts(reader, "us/chats") == ["cat", "dog", "bird", "red"]
        assert all("train" in name for name in hub.downloads(".jsonl"))

        hub.commit("us/chats", shards(train=["big"]))
        assert prompts(reader, "us/chats") == ["big"]
        assert prompts(reader, "us/chats::revision=v1,split=extra") == ["two"]
        assert "v2" in prompts(reader, "us/chats::revision=v2")
        assert "has no split dev, only train" in prompts(reader, "us/chats::split=dev")
        assert "cannot be loaded from the hub" in prompts(reader, "us/nothing")

    with start(READ, hub.environment | {"HF_HUB_OFFLINE": "1"}) as reader:
        # Another --max_length misses the token cache, so the downloaded rows are read again.
        assert prompts(reader, "us/chats") == prompts(reader, "us/chats", max_length=99) == ["big"]
        assert prompts(reader, "us/chats::revision=v1,split=extra", max_length=99) == ["two"]
        assert "cannot be" in prompts(reader, "us/chats::revision=v1,split=test")


@pytest.mark.slow
def test_one_rank_asks_the_hub_for_all(hub):
    hub.commit("us/chats", shards(train=["cat"]))
    hub.delays["README.md"] = 2
    with start(READ, hub.environment) as first, start(READ, hub.environment) as second:
        for reader in (first, second):  # Both have done their imports once they answer.
            assert "cannot be loaded" in prompts(reader, "us/nothing")
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(prompts, (first, second), ["us/chats"] * 2)) == [["cat"]] * 2
    assert hub.requests.count(("HEAD", "resolve", "main", "README.md")) == len(hub.downloads(".jsonl")) == 1


def test_a_data_set_that_the_library_has_cached_is_read_offline(hub):
    hub.commit("us/chats", shards(train=["cat", "dog"]))
    assert start("datasets.load_dataset('us/chats')", hub.environment).wait() == 0
    with start(READ, hub.environment | {"HF_HUB_OFFLINE": "1"}) as reader:
        assert prompts(reader, "us/chats") == ["cat", "dog"]
        assert "revision v1 of us/chats has not been read here" in prompts(reader, "us/chats::revision=v1")


TRAIN = """
import datetime, sys, torch
torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=600))
torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=6))
from zerotune.cli import main
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_slow_download_on_one_node_does_not_time_the_other_out(hub, flags, tmp_path):
    """Two nodes of one rank, whose collectives wait 6 seconds. Only one node has to download the weights."""
    model = tmp_path / "model"
    tiny.model().save_pretrained(model, max_shard_size="50KB")
    tiny.tokenizer().save_pretrained(model)
    hub.commit("us/model", {file.name: file.read_bytes() for file in model.iterdir()})
    cached = f"from huggingface_hub import snapshot_download; snapshot_download('us/model', cache_dir='{tmp_path}/0')"
    assert start(cached, hub.environment).wait() == 0
    hub.delays[max(file.name for file in model.glob("*.safetensors"))] = 9

    shared = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= hub.environment | {"DS_ACCELERATOR": "cpu", "HF_HUB_DOWNLOAD_TIMEOUT": "60"}
    line = words(**flags | {"model_name": "us/model", "max_steps": 1})
    # The first rank is the one that speaks, so it is the one with an empty cache.
    nodes = [
        start(TRAIN, shared | {"RANK": str(rank), "HF_HUB_CACHE": f"{tmp_path}/{1 - rank}"}, *line) for rank in range(2)
    ]
    outputs = [node.communicate(timeout=180)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert "Downloading the weights of us/model" in outputs[0] and len(column(flags["output_dir"], "loss")) == 1


STREAM = """
import json, sys
from tests.data.test_stream import Reading
from tests.support import tiny
from zerotune.data.corpus import load_corpus
from zerotune.settings import Settings

options = {"dataset_name": ["us/rows"], "eval_fraction": 0, "streaming": True, "shuffle_buffer": 16}
corpus = load_corpus(Settings.of(options).data_spec, tiny.tokenizer())
for line in sys.stdin:
    steps, done, stored = json.loads(line)
    read = Reading(corpus, steps, 1, done, stored)
    print(json.dumps([read.rows, read.positions[steps].decode()]), flush=True)
"""


def parquet_files(count, rows, first_row=0):
    files = {}
    for index in range(count):
        start = first_row + index * rows
        table = pa.Table.from_pylist([{"prompt": f"row {n}\n", "completion": "a"} for n in range(start, start + rows)])
        content = io.BytesIO()
        pq.write_table(table, content, row_group_size=50)
        files[f"data/train-{index:05}-of-{count:05}.parquet"] = content.getvalue()
    return files


def test_a_stream_opens_few_files_and_resumes_at_its_own_commit(hub):
    def read(*request):
        print(json.dumps(request), file=reader.stdin, flush=True)
        return json.loads(next(line for line in reader.stdout if line.startswith("[[")))

    hub.commit("us/rows", parquet_files(8, 150))
    with start(STREAM, hub.environment) as reader:
        first, position = read(500, 0, None)
        assert len(set(hub.downloads(".parquet"))) <= 5  # `datasets` takes the schema from the first file.
        hub.commit("us/rows", parquet_files(2, 10, first_row=5000))
        rest, _ = read(1200, 500, position)
    assert reader.returncode == 0
    assert sorted(first + rest) == list(range(1200))


@pytest.mark.slow
def test_two_ranks_stream_class_labels_from_the_hub_and_exit_cleanly_with_files_open(hub, flags):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])})
    files = {}
    for name, count in {
        "train-00000-of-00002": 9000,
        "train-00001-of-00002": 9000,
        "validation-00000-of-00001": 8,
    }.items():
        rows = [{"text": f"{name} {index}", "label": index % 2} for index in range(count)]
        content = io.BytesIO()
        datasets.Dataset.from_list(rows, features).to_parquet(content, batch_size=500)
        files[f"data/{name}.parquet"] = content.getvalue()
    hub.commit("us/labels", files)

    flags |= {"dataset_name": "us/labels", "streaming": True, "shuffle_buffer": 12, "eval_fraction": None}
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "DS_ACCELERATOR": "cpu"}
    for steps in (3, 6):
        line = words(**flags | {"max_steps": steps, "no_shuffle": None})
        ranks = [
            start("from zerotune.cli import main; main()", hub.environment | shared | own, "train", *line)
            for own in ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(2))
        ]
        said = [rank.communicate(timeout=200)[0] for rank in ranks]
        assert [rank.returncode for rank in ranks] == [0, 0]
        assert "8 eval examples" in said[0] and "no (2,500), yes (2,500)" in said[0]
    assert len(column(flags["output_dir"], "loss")) == 6
