"""The layouts of other tools and of well-known data sets, and columns that must not be overlooked."""

import json
import re

import pytest

from tests.support import templates
from tests.support.templates import chat, said
from zerotune.errors import UserError
from zerotune.migration.tokens import FirstRelease

Q, GOOD, BAD = "7 x 6?", "42.", "48."


def as_chatml(*texts, system=None, learned=-1):
    """One sequence of a conversation, in which only the last turn is learned, or with `learned=0` all answers."""
    lines = [f"<|im_start|>system\n{system}<|im_end|>\n"] * bool(system)
    for index, text in enumerate(texts):
        is_learned = index % 2 and (learned == 0 or index == len(texts) - 1)
        body = f"⟦{text}<|im_end|>⟧" if is_learned else f"{text}<|im_end|>"
        lines.append(f"<|im_start|>{('user', 'assistant')[index % 2]}\n{body}\n")
    return "".join(lines).removesuffix("\n")


def plain(*answers):
    return [f"{Q}⟦{answer}</s>⟧" for answer in answers]


def trimmed(texts):
    return [text.removesuffix("\n") for text in texts]


def node(number, parent, text, **keys):
    role = "prompter" if text.endswith("?") else "assistant"
    return {"message_id": str(number), "parent_id": parent and str(parent), "role": role, "text": text, **keys}


def typed(role, text, key="text", **keys):
    return {"role": role, "content": [{"type": "text", key: text}], **keys}


def vertex(role, text):
    return {"role": role, "parts": [{"text": text}]}


CHAT, CHAT_PAIR = [as_chatml(Q, GOOD)], [as_chatml(Q, GOOD), as_chatml(Q, BAD)]
TWO_ANSWERS = {"prompt": Q, "response_0": BAD, "response_1": GOOD}
LAYOUTS = {
    "oasst, nested": ([node(1, None, Q, replies=[node(2, 1, GOOD)])], CHAT),
    "oasst, trees": ([{"message_tree_id": "1", "prompt": node(1, None, Q, replies=[node(2, 1, GOOD)])}], CHAT),
    "oasst, flat": (
        [node(1, None, Q), node(2, 1, BAD, rank=1), node(3, 1, GOOD, rank=0), node(4, 3, "Sure?"), node(5, 4, "Yes.")],
        [as_chatml(Q, GOOD), as_chatml(Q, GOOD, "Sure?", "Yes.")],
    ),
    "swift, history": (
        [{"query": "Twice?", "response": "84.", "history": [[Q, GOOD]]}],
        [as_chatml(Q, GOOD, "Twice?", "84.", learned=0)],
    ),
    "swift, pair": ([{"messages": chat(Q, GOOD), "rejected_response": BAD}], CHAT_PAIR),
    "swift, plain pair": ([{"query": Q, "response": GOOD, "rejected_response": BAD}], plain(GOOD, BAD)),
    "llama-factory": (
        [
            {
                "messages": [
                    typed("user", Q, "value", loss_weight=0.0),
                    typed("assistant", GOOD, "value", loss_weight=1.0),
                ]
            }
        ],
        CHAT,
    ),
    "two conversations": ([{"chosen_messages": chat(Q, GOOD), "rejected_messages": chat(Q, BAD)}], CHAT_PAIR),
    "bedrock": (
        [
            {
                "schemaVersion": "bedrock-conversation-2024",
                "system": [{"text": "Be brief."}],
                "messages": [said("user", [{"text": Q}]), said("assistant", [{"text": GOOD}])],
            }
        ],
        [as_chatml(Q, GOOD, system="Be brief.")],
    ),
    "exchanges": ([{"conversation": [{"human": Q, "assistant": GOOD}]}], CHAT),
    "a list per line": ([chat(Q, GOOD), chat(Q, BAD)], CHAT_PAIR),
    "vertex": (
        [{"systemInstruction": vertex("system", "Be brief."), "contents": [vertex("user", Q), vertex("model", GOOD)]}],
        [as_chatml(Q, GOOD, system="Be brief.")],
    ),
    "vertex, scored": (
        [
            {
                "contents": [vertex("user", Q)],
                "completions": [
                    {"score": 0, "completion": vertex("model", BAD)},
                    {"score": 1, "completion": vertex("model", GOOD)},
                ],
            }
        ],
        CHAT_PAIR,
    ),
    "saferlhf": ([TWO_ANSWERS | {"better_response_id": 1, "safer_response_id": 0}], plain(GOOD, BAD)),
    "shp": (
        [
            {"history": Q, "human_ref_A": one, "human_ref_B": other, "labels": int(one == GOOD), "score_A": 3}
            for one, other in ((GOOD, BAD), (BAD, GOOD))
        ],
        plain(GOOD, BAD) * 2,
    ),
    "arena": (
        [
            {"conversation_a": chat(Q, BAD), "conversation_b": chat(Q, GOOD), "winner": winner}
            for winner in ("model_b", "tie")
        ],
        CHAT_PAIR,
    ),
    "arena, in rounds": (
        [
            {
                "prompt": json.dumps([Q]),
                "response_a": json.dumps([BAD]),
                "response_b": json.dumps([GOOD]),
                "winner_model_a": 0,
                "winner_model_b": 1,
                "winner_tie": 0,
            }
        ],
        CHAT_PAIR,
    ),
    "ultrafeedback": (
        [
            {
                "instruction": Q,
                "completions": [
                    {"response": text, "overall_score": score} for text, score in (("40.", 5), (GOOD, 9), (BAD, 1))
                ],
            }
        ],
        plain(GOOD, BAD),
    ),
    "nectar": ([{"prompt": Q, "answers": [{"answer": BAD, "rank": 2}, {"answer": GOOD, "rank": 1}]}], plain(GOOD, BAD)),
    "distilabel": ([{"instruction": Q, "generations": [BAD, GOOD], "ratings": [2, 5]}], plain(GOOD, BAD)),
    "ranked": ([{"prompt": Q, "ranked_responses": [GOOD, "40.", BAD]}], plain(GOOD, BAD)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_is_read_as_meant(shown, name):
    rows, expected = LAYOUTS[name]
    assert trimmed(shown(rows)) == expected


def test_the_safer_answer_is_chosen_as_the_notice_says(shown, load):
    rows = [TWO_ANSWERS | {"better_response_id": 1, "safer_response_id": 0}]
    [notice] = (text for text in load(rows).pool.parts[0].counts.notices() if "safer" in text)
    assert shown(rows, columns=re.search(r"--columns (\S+)", notice)[1]) == plain(BAD, GOOD)


def test_nectars_transcript_becomes_turns_under_a_chat_template(shown):
    prompt = f"\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: {Q}\n\nAssistant: "
    row = {"prompt": prompt, "answers": [{"answer": BAD, "rank": 2}, {"answer": GOOD, "rank": 1}]}
    assert trimmed(shown([row], apply_chat_template=True)) == [
        as_chatml("Hi", "Hello", Q, said) for said in (GOOD, BAD)
    ]


def test_rows_keyed_by_their_ids(shown):
    rows = {"101": {"question": Q, "answer": GOOD}, "102": {"question": Q, "answer": BAD}}
    assert shown(json.dumps(rows, indent=1).encode(), "d.json") == plain(GOOD, BAD)


def test_a_parquet_file_with_json_columns(shown, tmp_path):
    import datasets

    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list([{"messages": chat(Q, GOOD)}], features).to_parquet(tmp_path / "d.parquet")
    assert trimmed(shown(None, "d.parquet")) == CHAT


def test_a_long_first_row_with_a_data_list_is_still_a_row(shown):
    rows = [{"data": [{"note": "x" * 70_000}], "prompt": Q, "completion": answer} for answer in (GOOD, BAD)]
    assert shown(rows) == plain(GOOD, BAD)


CALL = {"name": "tide_at", "arguments": {"port": "Brest"}}
FUNCTION = templates.TOOLS[0]["function"]
AGENTS = {
    "swift": {
        "tools": json.dumps(templates.TOOLS),
        "messages": [
            said("user", Q),
            said("tool_call", json.dumps(CALL)),
            said("tool_response", "4.1 m"),
            said("assistant", GOOD),
        ],
    },
    "bedrock": {
        "toolConfig": {
            "tools": [
                {
                    "toolSpec": {
                        "name": "tide_at",
                        "description": FUNCTION["description"],
                        "inputSchema": {"json": FUNCTION["parameters"]},
                    }
                }
            ]
        },
        "messages": [
            said("user", [{"text": Q}]),
            said("assistant", [{"toolUse": {"toolUseId": "a", "name": "tide_at", "input": CALL["arguments"]}}]),
            said("user", [{"toolResult": {"toolUseId": "a", "content": [{"text": "4.1 m"}]}}]),
            said("assistant", [{"text": GOOD}]),
        ],
    },
    "vertex": {
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "contents": [
            vertex("user", Q),
            {"role": "model", "parts": [{"functionCall": {"name": "tide_at", "args": CALL["arguments"]}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "tide_at", "response": "4.1 m"}}]},
            vertex("model", GOOD),
        ],
    },
}
CALLING = [said("user", Q), said("assistant", "", tool_calls=[{"type": "function", "function": CALL}])]


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_chat_has_the_tokens_of_its_openai_spelling(shown, name):
    words = templates.tokenizer("qwen2_5")
    standard = {"tools": templates.TOOLS, "messages": [*CALLING, said("tool", "4.1 m"), said("assistant", GOOD)]}
    assert shown([AGENTS[name]], tokenizer=words) == shown([standard], tokenizer=words)


def test_xlam_has_the_tokens_of_its_openai_spelling(shown):
    words = templates.tokenizer("qwen2_5")
    tools = [FUNCTION | {"parameters": {"port": {"type": "str", "description": "A port."}}}]
    row = {"id": 0, "query": Q, "answers": json.dumps([CALL]), "tools": json.dumps(tools)}
    assert shown([row], tokenizer=words) == shown([{"tools": templates.TOOLS, "messages": CALLING}], tokenizer=words)


RATED = [{"prompt": Q, "response": text, "helpfulness": rating} for text, rating in ((BAD, 0), (GOOD, 4), ("40.", 2))]


def test_rated_answers_need_a_threshold_or_an_objective_that_uses_them(shown, load):
    with pytest.raises(UserError, match=r"'helpfulness' rates.*--min_rating.*--objective dpo.*--columns helpfulness="):
        load(RATED)
    assert shown(RATED, min_rating=3) == plain(GOOD)
    assert shown(RATED, objective="dpo") == plain(GOOD, BAD)
    assert shown(RATED, columns="helpfulness=") == plain(BAD, GOOD, "40.")
    labelled = load(RATED, objective="kto", min_rating=2)
    assert [example.label for example in labelled.examples(labelled.train)] == [False, True, True]


def test_scores_beside_an_explicit_pair_are_only_a_note(load):
    corpus = load([{"prompt": Q, "chosen": GOOD, "rejected": BAD, "score_chosen": 9, "score": 1}])
    assert corpus.kind == "pair" and "score_chosen, score" in next(corpus.pool.parts[0].counts.notices())


@pytest.mark.parametrize(
    ("late", "column"),
    [
        ({"rejected_response": BAD}, "rejected_response"),
        ({"is_correct": False}, "is_correct"),
        ({"score": 0}, "score"),
        ({"stars": 1}, "stars"),
        ({"feedback": "thumbs_down"}, "feedback"),
        ({"completion": "B", "choices": [GOOD, BAD]}, "choices"),
        ({"history": [["Hi", "Hello"]]}, "history"),
        ({"images": ["cat.png"]}, "images"),
    ],
)
def test_a_column_that_changes_the_meaning_is_never_overlooked(load, late, column):
    """It first appears far down the file, after the format was detected."""
    rows = [{"prompt": Q, "completion": GOOD}] * 3000 + [{"prompt": Q, "completion": BAD} | late]
    with pytest.raises(UserError, match=rf"(?s)row 3000.*'{column}'.*--columns {column}="):
        load(rows)
    assert len(load(rows, columns=f"{column}=").train) == len(rows)


def test_a_run_of_the_first_release_reads_its_rows_as_before(shown):
    assert shown(RATED, pipeline=FirstRelease) == plain(BAD, GOOD, "40.")
    assert shown([{"query": Q, "response": GOOD, "history": [["Hi", "Hello"]]}], pipeline=FirstRelease) == plain(GOOD)


def test_advice_names_none_of_the_files_columns_as_the_answer(load):
    with pytest.raises(UserError, match="no known format") as error:
        load([{"frage": Q, "gut": GOOD, "schlecht": BAD}])
    assert not re.search("=(frage|gut|schlecht)", str(error.value))


@pytest.mark.parametrize(
    ("row", "labels"),
    [
        ({"input_ids": [7, 8, 9]}, [[-100, 8, 9]]),
        ({"input_ids": [7, 8, 9, 3], "labels": [-100, -100, 9, 3], "attention_mask": [1, 1, 1, 0]}, [[-100, -100, 9]]),
        ({"input_ids": [3, 3, 7, 8, 2, 3, 3]}, [[-100, 8, 2]]),
        ({"input_ids": [7, 8, 9], "completion_mask": [0, 0, 1]}, [[-100, -100, 9]]),
        ({"input_ids": [7, 8, 9, 10], "seq_lengths": [2, 2]}, [[-100, 8], [-100, 10]]),
        ({"prompt_ids": [7], "chosen_ids": [8, 2], "rejected_ids": [9, 2]}, [[-100, 8, 2], [-100, 9, 2]]),
    ],
)
def test_tokenized_rows_are_taken_as_they_are(load, row, labels):
    corpus = load([row])
    assert [part.as_lists()[1] for example in corpus.examples(corpus.train) for part in example.sequences] == labels


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [7, 8, 9], "labels": [8, 9, -100]}, "must not be shifted"),
        ({"input_ids": [7, 8], "labels": [7]}, "1 entries, and input_ids has 2"),
        ({"input_ids": [7, 10**6]}, "1,?000,?000"),
        ({"input_ids": [7, -1]}, "-1"),
    ],
)
def test_tokenized_rows_that_cannot_be_right_are_refused(load, row, cause):
    with pytest.raises(UserError, match=cause):
        load([row])
