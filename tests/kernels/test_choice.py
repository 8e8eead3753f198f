"""How a kernel is chosen. The kernels here are small functions, which advance a made-up clock."""

import json
from types import SimpleNamespace

import pytest
import torch

from tests.support.ranks import Launch
from tests.support.transformed import chooser
from zerotune.kernels import choice


class Kernels:
    def __init__(self, **seconds):
        self.seconds = seconds
        self.now = 0.0
        self.calls = []

    def run(self, name):
        self.calls.append(name)
        self.now += self.seconds[name]
        if name == "broken":
            raise RuntimeError("no compiler\nand a long trace")
        return [torch.ones(3), torch.full([2], {"wrong": 1.01, "nan": torch.nan}.get(name, 1.0))]

    def choose(self, by, shapes=(8, 8)):
        self.calls.clear()
        choice.time = SimpleNamespace(perf_counter=lambda: self.now)
        return by.choose("part", shapes, {name: lambda name=name: self.run(name) for name in self.seconds})


@pytest.fixture(autouse=True)
def own_cache_and_clock(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROTUNE_CACHE", str(tmp_path))
    monkeypatch.setattr(choice, "time", choice.time)


def timed(**others):
    return chooser("fast", "faster", "slow", "wrong", "nan", "broken", is_timed=True, **others)


def test_the_fastest_that_agrees_wins_and_each_failure_is_one_notice(capsys):
    kernels = Kernels(plain=4, broken=0, wrong=1, nan=1, slow=5, fast=3, faster=2, forbidden=1)
    assert kernels.choose(timed()) == "faster" and "forbidden" not in kernels.calls
    assert capsys.readouterr().err.splitlines() == [
        "note: the broken kernel is not used, because it does not run here: no compiler",
        "note: the wrong kernel is not used, because it gives wrong results on this device",
        "note: the nan kernel is not used, because it gives wrong results on this device",
        "note: the slow kernel is not used, because it takes 5000.00 ms here, where plain takes 4000.00 ms",
    ]


def test_times_are_cached_by_shape_but_a_winner_is_checked_every_time(tmp_path):
    kernels = Kernels(plain=4, slow=5, fast=3)
    assert kernels.choose(timed()) == "fast"
    kernels.seconds |= {"slow": 1, "fast": 9}
    assert kernels.choose(timed()) == "fast" and sorted(kernels.calls) == ["fast", "plain"]
    assert kernels.choose(timed(), shapes=(8, 16)) == "slow"
    for file in (tmp_path / "kernels").iterdir():
        file.write_text('{"fast": ')
    assert kernels.choose(timed()) == "slow"


def test_a_cache_that_cannot_be_written_changes_nothing(tmp_path):
    (tmp_path / "kernels").write_text("a file")
    assert Kernels(plain=4, fast=3).choose(timed()) == "fast"


@pytest.mark.parametrize(("first", "later", "expected"), [(3, 5, "fast"), (5, 3, "plain")])
def test_a_resume_repeats_the_recorded_choice_without_the_cache(monkeypatch, tmp_path, first, later, expected):
    assert Kernels(plain=4, fast=first).choose(before := timed()) == expected
    monkeypatch.setenv("ZEROTUNE_CACHE", str(tmp_path / "another host"))
    resumed = timed(recorded=json.loads(json.dumps(before.choices)))
    assert Kernels(plain=4, fast=later).choose(resumed) == expected and resumed.choices == before.choices
    assert Kernels(plain=4, fast=later).choose(resumed, shapes=(1, 1)) != expected


def test_without_timing_the_first_that_agrees_wins():
    kernels = Kernels(plain=1, wrong=1, slow=9, fast=0)
    assert kernels.choose(chooser("wrong", "slow", "fast")) == "slow"


def choose_on_ranks():
    from dataclasses import replace

    from zerotune.distributed.startup import join

    ranks = join()
    kernels = Kernels(plain=4, broken=0, faster=1, fast=2, slow=(1, 5)[ranks.index])
    if ranks.index:
        kernels.run = lambda name, run=kernels.run: run("broken" if name == "faster" else name)
    print(f"chose {kernels.choose(replace(timed(), ranks=ranks))}\n", end="")


def test_a_kernel_that_fails_or_loses_on_one_rank_is_used_on_none():
    result = Launch(choose_on_ranks).finish()
    assert result.output.count("chose fast\n") == 2, result.output
    assert result.output.count("the faster kernel is not used") == result.output.count("the slow kernel is") == 1
