"""What becomes of the user's tools and environments, and of their failures."""

import asyncio
import sys
import threading

import pytest

from zerotune import toolbox
from zerotune.episodes.environment import Workplace
from zerotune.errors import UserError

SOURCE = '''
import asyncio, sqlite3, sys, threading

never = threading.Event()

def blocking(how: str):
    """A tool.

    Args:
        how: What to do.
    """
    return {"hang": never.wait, "exit": sys.exit, "raise": lambda: 1 / 0, "stop": iter(()).__next__}.get(how, dict)()

async def waiting(how: str):
    """A tool.

    Args:
        how: What to do.
    """
    await asyncio.sleep(100 if how == "hang" else 0)
    if how == "stop":
        raise asyncio.CancelledError
    return blocking(how)

def undocumented(a: int): ...

class Own:
    def __init__(self):
        self.connection = sqlite3.connect(":memory:")

    def reset(self, value):
        return value

    def count(self) -> int:
        """Count."""
        return self.connection.execute("select 7").fetchone()[0]

    def respond(self, message):
        return message["content"]

    def get_reward(self):
        return float("nan")

    def _private(self): ...

class WithHelper(Own):
    def helper(self, a): ...

class NoReset: ...
'''


@pytest.fixture
def load(tmp_path):
    (tmp_path / "my.py").write_text(SOURCE)

    def loaded(*tools, environment=None):
        locations = tuple(f"{tmp_path}/my.py:{name}" for name in tools)
        return toolbox.load(toolbox.AgentCode(locations, environment and f"{tmp_path}/my.py:{environment}"))

    return loaded


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize("tool", ["blocking", "waiting"])
def test_whatever_a_tool_does_becomes_its_result(load, tool):
    workplace = Workplace(load(tool), None, timeout=0.3)
    calls = [call(tool, how=how) for how in ("hang", "exit", "raise", "stop", "work")]
    results = asyncio.run(workplace.run([*calls, call(tool, why=1)]))
    stopped = "StopIteration" if tool == "blocking" else "cancelled"
    expected = ["within 0.3 seconds", "SystemExit", "{'error': 'division by zero'}", stopped, "{}", "'why'"]
    for result, part in zip(results, expected, strict=True):
        assert part in result.message["content"] and (result.failure is None) == (part == "{}")
    assert workplace.is_spoiled and all(thread.daemon for thread in threading.enumerate() if thread.name == "tool")
    sys.modules[workplace.toolbox.functions[tool].__module__].never.set()


def test_an_instance_stays_on_one_thread_and_only_its_public_methods_are_tools(load):
    loaded = load("blocking", environment="Own")
    workplace = Workplace(loaded, loaded.environment_of({}), timeout=5)
    assert [schema["function"]["name"] for schema in loaded.schemas(workplace.kind)] == ["blocking", "count"]
    assert asyncio.run(workplace.reset({"value": "Go.", "other": 1})) == "Go."
    results = asyncio.run(workplace.run([call("count"), call("get_reward"), call("_private"), call("respond")]))
    assert results[0].message == {"role": "tool", "name": "count", "content": "7"}
    assert all("not found" in result.failure for result in results[1:])


def test_a_wrong_value_from_an_environment_is_named(load):
    loaded = load(environment="Own")
    workplace = Workplace(loaded, loaded.environment_of({}), timeout=5)
    for coroutine, message in [
        (workplace.reset({"value": 3}), r"Own\.reset.*returned 3"),
        (workplace.reset({}), r"Own\.reset.*missing 1 required"),
        (workplace.respond({"content": [{"text": "a"}]}), r"Own\.respond.*not a text"),
        (workplace.reward(), r"Own\.get_reward.*returned nan"),
    ]:
        with pytest.raises(UserError, match=message):
            asyncio.run(coroutine)


@pytest.mark.parametrize(
    ("tools", "environment", "message"),
    [
        (["undocumented"], None, "no docstring"),
        (["Own"], None, "is a class"),
        (["blocking", "blocking"], None, "two tools are named blocking"),
        ([], "WithHelper", "WithHelper.helper is public"),
        ([], "NoReset", "has no method reset"),
        ([], "Absent", "Own, WithHelper, NoReset"),
    ],
)
def test_code_that_cannot_work_is_refused_as_it_loads(load, tools, environment, message):
    with pytest.raises(UserError, match=message):
        load(*tools, environment=environment)
