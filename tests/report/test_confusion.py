import re

import jinja2
import pytest

from zerotune.hooks.confusion import ClassifierMetrics, Confusion, evaluation_line, of_the_result
from zerotune.report.confusion import ShownConfusion


def test_macro_f1_counts_the_classes_that_are_labelled_or_predicted():
    confusion = Confusion.of("abcd", [(0, 0), (0, 0), (0, 1), (1, 1), (1, 2)])
    assert confusion.counts == {"a": {"a": 2, "b": 1}, "b": {"b": 1, "c": 1}, "c": {}, "d": {}}
    first = confusion.scores()[0]
    assert (first.precision, first.recall) == (1, 2 / 3)
    assert confusion.macro_f1 == pytest.approx((0.8 + 0.5 + 0) / 3)


def test_the_matrix_of_a_run_that_keeps_its_best_checkpoint_is_that_ones():
    lines = []
    for step, loss in enumerate([0.1, 0.7, 0.5, 0.9]):
        metrics = ClassifierMetrics({"eval_loss": loss}, Confusion.of("ab", [(0, 1)] * (step + 1)))
        lines += [{"step": step, "loss": 0.0}, evaluation_line(step, metrics)]
    assert of_the_result(lines, keeps_best=False) == (3, Confusion({"a": {"b": 4}, "b": {}}))
    assert of_the_result(lines, keeps_best=True) == (2, Confusion({"a": {"b": 3}, "b": {}}))


def test_many_classes_are_shown_by_their_most_frequent_mistakes(capsys):
    classes = [f"class_{index}" for index in range(77)]
    confusion = Confusion.of(classes, [(1, 2), *[(70, 3)] * 5, *[(4, 4)] * 9])
    confusion.show("step 1")
    lines = capsys.readouterr().out.splitlines()
    assert [line.split() for line in lines[2:]] == [["class_70", "class_3", "5"], ["class_1", "class_2", "1"]]

    environment = jinja2.Environment(loader=jinja2.PackageLoader("zerotune.report", "."), autoescape=True)
    environment.filters["printable"] = str
    page = environment.get_template("confusion.jinja").module.section(ShownConfusion(1, confusion, False))
    assert re.findall(r">(class_\d+)<", page) == ["class_70", "class_3", "class_1", "class_2", *classes]
