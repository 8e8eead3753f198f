import pytest

from tests.support import tiny
from zerotune.data.corpus import tokenize_corpus
from zerotune.data.pipeline import Pipeline
from zerotune.settings import Settings


@pytest.fixture(scope="session")
def words():
    return tiny.tokenizer()


@pytest.fixture
def load(tmp_path, words):
    """Rows, a file's bytes or a source -> the corpus, with nothing held out unless asked."""

    def load(data, name="data.jsonl", tokenizer=words, pipeline=Pipeline, **options):
        if isinstance(data, bytes):
            (tmp_path / name).write_bytes(data)
        elif isinstance(data, list):
            tiny.write_jsonl(tmp_path / name, data)
        sources = data if isinstance(data, tuple) else (str(tmp_path / name),)
        spec = Settings.of({"dataset_name": sources, "eval_fraction": 0} | options).data_spec
        return tokenize_corpus(pipeline(spec, tokenizer))

    return load


@pytest.fixture
def shown(load, words):
    """Each sequence as text, with what is learned in brackets."""

    def shown(data, name="data.jsonl", tokenizer=words, **options):
        corpus, texts = load(data, name, tokenizer, **options), []
        for ids, labels in (
            sequence.as_lists() for example in corpus.examples(corpus.train) for sequence in example.sequences
        ):
            learned = [False, *(label != -100 for label in labels), False]
            text = tokenizer.decode(ids)
            for at in reversed([at for at in range(len(ids) + 1) if learned[at] != learned[at + 1]]):
                cut = len(tokenizer.decode(ids[:at]))
                text = text[:cut] + "⟧⟦"[learned[at + 1]] + text[cut:]
            texts.append(text)
        return texts

    return shown
