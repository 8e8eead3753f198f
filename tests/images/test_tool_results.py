"""An image that a tool or an environment returns is refused, and never becomes the text of a Python object."""

import asyncio

import pytest
from PIL import Image

from zerotune.episodes.environment import Workplace
from zerotune.errors import UserError
from zerotune.toolbox import EnvironmentKind, Toolbox

PICTURE = Image.new("RGB", (4, 4))


def given_by(method, value):
    class Screen:
        def reset(self):
            return value if method == "reset" else None

        def respond(self, message):
            return value

    kind = EnvironmentKind(Screen, Screen)
    workplace = Workplace(Toolbox({"look": lambda: value}, [], {None: kind}, [], []), kind, 0)

    async def play():
        await workplace.reset({})
        if method == "respond":
            return await workplace.respond({"role": "assistant", "content": "a"})
        return await workplace.run([{"function": {"name": "look", "arguments": {}}}])

    return asyncio.run(play())


@pytest.mark.parametrize("method", ["look", "reset", "respond"])
@pytest.mark.parametrize(
    "value",
    [
        PICTURE,
        ("the screen", PICTURE),
        {"role": "user", "content": "a", "images": [PICTURE]},
        b"\x89PNG\r\n",
        {"type": "image", "path": "a.png"},
        {"content": [{"type": "image", "data": "AAAA", "mimeType": "image/png"}]},
        [{"type": "text", "text": "a"}, {"type": "input_image", "image_url": "a.png"}],
    ],
)
def test_an_image_is_refused(method, value):
    with pytest.raises(UserError, match=f"{method}, on .*has returned an image"):
        given_by(method, value)


def test_a_result_that_only_speaks_of_an_image_or_holds_itself_is_text():
    value = {"type": "image", "name": "ubuntu", "layers": []}
    value["layers"].append(value)
    [result] = given_by("look", value)
    assert result.message["content"] == str(value)
