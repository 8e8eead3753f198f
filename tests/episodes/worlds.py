"""Tools, environments and rewards for the tests. All that the model must not learn says GIVEN."""

import asyncio
import os
import sqlite3
import time


def look_up(key: str) -> str:
    """Look a key up.

    Args:
        key: The key.
    """
    if key.startswith("K"):
        raise KeyError(f"GIVEN no {key}")
    return f"GIVEN {key} " * len(key)


def varied(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


class Quiz:
    """It asks again twice."""

    def reset(self, level, **_):
        self.level = level
        self.keys = []
        self.answers = 0
        return f" GIVEN level {level}"

    def look_up(self, key: str) -> str:
        """Look a key up.

        Args:
            key: The key.
        """
        self.keys.append(key)
        return look_up(key)

    async def respond(self, message):
        assert message["role"] == "assistant" and "tool_calls" not in message
        self.answers += 1
        return ["GIVEN again", [{"role": "user", "content": "GIVEN once more"}], None][self.answers - 1]

    def get_reward(self):
        if os.environ.get("BROKEN_LEVEL") == str(self.level):
            raise OSError("the judge is down")
        return len(self.keys) + self.level


def seen(environments, completions, prompts, log_extra):
    log_extra("keys", [environment.keys for environment in environments])
    assert len(set(map(id, environments))) == len(environments) and "GIVEN level" in prompts[0][-1]["content"]
    return [len(messages) / 10 for messages in completions]


class Slow:
    def reset(self, **_):
        self.turns = 0

    def respond(self, message):
        time.sleep(float(os.environ["SECONDS_PER_TURN"]))
        self.turns += 1
        return "GIVEN again" if self.turns < 3 else None

    def get_reward(self):
        return self.turns


class Meeting:
    """No episode can go on before all twelve have reached the same turn."""

    barrier = asyncio.Barrier(12)

    def reset(self, **_):
        self.turns = 0

    async def respond(self, message):
        await self.barrier.wait()
        self.turns += 1
        return "GIVEN again" if self.turns < 3 else None

    def get_reward(self):
        return self.turns


class Database:
    """Its connection is bound to the thread that has imported this file."""

    connection = sqlite3.connect(":memory:")

    def reset(self, seed):
        return f"GIVEN task {seed}"

    def look_up(self, key: str) -> str:
        """Look a key up.

        Args:
            key: The key.
        """
        return self.connection.execute("select 'GIVEN row'").fetchone()[0]

    def get_reward(self):
        return 1.0


BOTH = {"quiz": Quiz, "database": lambda: Database()}


class Wordy:
    def reset(self, **_):
        self.replies = ["GIVEN " * 300, "GIVEN <|im_end|>"]
        return " GIVEN task"

    def respond(self, message):
        return self.replies.pop()

    def get_reward(self):
        return 1
