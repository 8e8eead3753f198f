"""The user's Python files: how they are found, and that no cache outlives an edit of anything that they use."""

import sys

import pytest

from tests.support import tiny
from zerotune import plugins
from zerotune.data.corpus import load_corpus
from zerotune.settings import Settings

USES = {
    "import": "from helper import SUFFIX\ndef suffix(): return SUFFIX",
    "import in a function": "def suffix():\n    import helper\n    return helper.SUFFIX",
    "import through another": "import middle\ndef suffix(): return middle.helper.SUFFIX",
    "relative import": "from .helper import SUFFIX\ndef suffix(): return SUFFIX",
    "import by name": "SUFFIX = __import__('hel' + 'per').SUFFIX\ndef suffix(): return SUFFIX",
    "file": "with open(__file__[:-6] + 'helper.py') as file: TEXT = file.read()\ndef suffix(): return TEXT[10:-1]",
    "file in a function": "def suffix():\n    with open(__file__[:-6] + 'helper.py') as f: return f.read()[10:-1]",
    "native code": "import pyarrow\ndef suffix():\n    return pyarrow.OSFile('helper.py').read().decode()[10:-1]",
    "folder": "import glob\ndef suffix(): return max(glob.glob('words/*'))[6:]",
}
CONVERT = """
def convert(row):
    with open(__file__ + ".calls", "a") as file:
        file.write("x")
    return {"prompt": "a", "completion": suffix()}
"""


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("use", USES)
def test_the_token_cache_notices_an_edit_of_what_a_preprocessor_uses(tmp_path, monkeypatch, use):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "words").mkdir()
    words = tiny.tokenizer()
    (tmp_path / "pre.py").write_text(USES[use] + CONVERT)
    (tmp_path / "middle.py").write_text("import helper")
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"a": 1}])
    spec = Settings.of({"dataset_name": str(data), "preprocessor": f"{tmp_path}/pre.py:convert"}).data_spec
    texts = []
    for suffix in (" cat", " cat", " dog"):
        (tmp_path / "helper.py").write_text(f"SUFFIX = '{suffix}'")
        (tmp_path / "words" / suffix).touch()
        texts.append(words.decode(load_corpus(spec, words).pool[0].sequences[0].input_ids))
    assert texts == ["a cat</s>", "a cat</s>", "a dog</s>"]
    assert (tmp_path / "pre.py.calls").read_text() == "xx"


@pytest.mark.parametrize("has_init", [True, False])
def test_a_function_in_a_package_loads_by_its_file_and_by_its_dotted_name(tmp_path, monkeypatch, has_init):
    monkeypatch.chdir(tmp_path)
    package = tmp_path / f"scoring_{has_init}"
    (package / "inner").mkdir(parents=True)
    (package / "measures.py").write_text("VALUE = 7")
    (package / "inner" / "near.py").write_text("VALUE = 1")
    imports = "from . import near\n" + (f"from {'.' * 2 if has_init else package.name + '.'}measures import VALUE\n")
    (package / "inner" / "rewards.py").write_text(imports + "def score(): return VALUE + near.VALUE")
    for folder in (package, package / "inner") if has_init else ():
        (folder / "__init__.py").touch()
    assert plugins.from_module(f"{package.name}.inner.rewards.score", "--flag").function() == 8
    assert plugins.from_file(f"{package}/inner/rewards.py:score", "--flag").function() == 8
