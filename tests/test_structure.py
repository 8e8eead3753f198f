"""Rules about the source that import-linter, mypy and ruff cannot express."""

import ast
import configparser
import os
import re
from collections import Counter
from pathlib import Path

from tests.support.ranks import ROOT
from zerotune import objectives
from zerotune.options.fields import rules
from zerotune.settings.schema import all_fields

SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for folder in ("zerotune", "preprocess", "bench")
    for path in (ROOT / folder).rglob("*.py")
}


def outside(prefix):
    return {name: text for name, text in SOURCES.items() if not name.startswith(prefix)}


def test_no_objectives_name_is_a_string_outside_its_folder():
    # These name their parts, a column and an episode's key after them.
    namesakes = ("bench/gpu_check.py", "preprocess/rated.py", "zerotune/hooks/groups.py")
    generated = "zerotune/api/keywords.py"
    found = [
        f"{name}:{node.lineno}"
        for name, text in outside(("zerotune/objectives/", generated, *namesakes)).items()
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Constant) and node.value in objectives.REGISTERED
    ]
    assert found == []


def test_only_one_folder_knows_deepspeeds_attributes():
    private = re.compile(r"\bds_(?!configs)[a-z_]+|_hp_mapping|partitioned_groups|\bep_rank|_engine\.(zero|_engine)\b")
    assert [name for name, text in outside(("zerotune/distributed/", "bench/")).items() if private.search(text)] == []


def test_only_one_file_patches_other_libraries():
    patching = re.compile(r"unittest|\.forward = |\bsetattr\((?!self\.engine\.zero\.loss_scaler)")
    assert [name for name, text in outside("bench/").items() if patching.search(text)] == [
        "zerotune/distributed/patches.py"
    ]


def test_no_two_public_classes_have_the_same_name():
    names = Counter(
        node.name
        for text in outside("bench/").values()
        for node in ast.parse(text).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_every_option_says_whether_a_resume_may_change_it():
    assert all(rules(field).on_resume for field in all_fields().values())


def test_the_documented_install_takes_the_tested_version_of_each_library_with_a_floor():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    with_a_floor = re.findall(r"(\S+)>=", setup["options"]["install_requires"])
    pinned = re.findall(r"(\S+)==", (ROOT / "constraints.txt").read_text())
    assert "torch" in with_a_floor and set(with_a_floor) <= set(pinned)
    assert "pip install --constraint constraints.txt ." in (ROOT / "README.md").read_text()


def test_an_install_has_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    folders = [Path(folder) for folder, _, files in os.walk(ROOT / "zerotune", followlinks=True) if files]
    found = {".".join(folder.relative_to(ROOT).parts) for folder in folders if folder.name != "__pycache__"}
    assert set(setup["options"]["packages"].split()) == found
