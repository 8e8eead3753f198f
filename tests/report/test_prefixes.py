"""The report shows a prefix that prompts share only once."""

import re

from tests.report.test_rewards import MARKUP, page_of, run, text_of  # noqa: F401
from tests.support.episodes import SYSTEM, episode
from zerotune.hooks.episodes import GroupsFile
from zerotune.hooks.files import SampleFiles
from zerotune.report.prefixes import SharedPrefixes

RULES = f"{SYSTEM['content']}{MARKUP}\n"


def test_each_family_of_texts_has_its_prefix_and_nothing_is_lost():
    other = "Answer in French. " * 20
    texts = [
        f"{RULES}What is 2?",
        f"{other}What is 3?",
        f"{RULES}What is 4?",
        f"{other}Who?",
        "Hi 1",
        "Hi 2",
        "x" * 300,
    ]
    shared = SharedPrefixes([*texts, "x" * 300])
    assert shared.prefixes == [RULES, other]
    assert [shared.fold(text) for text in texts] == [
        (1, "What is 2?"),
        (2, "What is 3?"),
        (1, "What is 4?"),
        (2, "Who?"),
        (0, "Hi 1"),
        (0, "Hi 2"),
        (0, "x" * 300),
    ]


def test_sample_prompts_show_only_what_is_their_own(run):  # noqa: F811
    SampleFiles(run / "samples").after_samples(0, 0, [(f"{RULES}What is 2 * {n}?", str(2 * n)) for n in (3, 4)])
    page = page_of(run)
    rows = re.findall("<tr><td>.*?</tr>", page.partition('class="samples"')[2])
    assert list(map(text_of, rows)) == ["shared prefix 1 What is 2 * 3? 6", "shared prefix 1 What is 2 * 4? 8"]
    assert text_of(page).count(RULES.strip()) == 1 and "<script" not in page


def test_episodes_whose_prompts_differ_only_at_their_end_show_that_end(run):  # noqa: F811
    def playing(index, board):
        messages = [{"role": "user", "content": RULES + board}, {"role": "assistant", "content": "up"}]
        return episode(index, messages=messages, prompt_messages=1)

    GroupsFile(run / "groups.jsonl", 0).after_episodes(1, [playing(0, "Board A"), playing(1, "Board B")])
    page = page_of(run)
    articles = re.findall("<article.*?</article>", page, re.DOTALL)
    assert [text_of(article).partition("prompt: user ")[2] for article in articles] == [
        "shared prefix 1 Board A assistant up",
        "shared prefix 1 Board B assistant up",
    ]
    assert text_of(page).count(RULES.strip()) == 1
