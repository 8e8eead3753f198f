"""Tiny models that call tools, and the code that they call."""

import json

from bench import scripted
from tests.support import tiny

CODE = '''
import os, signal, sqlite3, time

print("loading")
open(__file__ + ".ran", "w").close()
database = sqlite3.connect(":memory:")


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    os.system("echo noise")
    return database.execute("select ? + ?", (a, b)).fetchone()[0]


def fail():
    """Fail."""
    raise ValueError("no")


def paint():
    """Clear the screen."""
    return "\\x1b[2J"


def hang():
    """Take long."""
    while True:
        try:
            time.sleep(60)
        except Exception:
            pass


class Counter:
    def reset(self, start=0, **row):
        self.count = start
        self.has_responded = False
        return f" Count from {start}."

    def add(self, a: int, b: int) -> int:
        """Add to the count.

        Args:
            a: One.
            b: The other.
        """
        self.count += a + b
        return self.count

    def respond(self, message):
        if not self.has_responded:
            self.has_responded = True
            return "again"

    def get_reward(self):
        return self.count
'''
ANSWER = "All done."


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def as_text(*calls):
    """In the syntax of Qwen's templates."""
    return "\n".join(f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>" for call in calls)


def write_code(folder):
    (folder / "tools.py").write_text(CODE)
    return folder / "tools.py"


def save_agent(folder, turn):
    """It writes `turn` after a user's message, and `ANSWER` after a tool's result.

    A scripted model reads only the last token, so the template ends each kind of prompt with a token of its own.
    """
    tokenizer = tiny.tokenizer(template=TEMPLATE)
    script = {"§": [turn], "¶": [ANSWER], turn: ["<|im_end|>"], ANSWER: ["<|im_end|>"]}
    scripted.add_pieces(tokenizer, script)
    model = tiny.model("qwen2", vocabulary=len(tokenizer), tie_word_embeddings=False)
    scripted.follow(model, tokenizer, script)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


# It knows nothing of tool schemas, so zerotune writes them, and so does an export's template.
TEMPLATE = (
    "{% set last = namespace(role='') %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}"
    "{% if m.role == 'assistant' %}{{ '¶' if last.role == 'tool' else '§' }}{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ '' if loop.first else '\\n' }}"
    "<tool_call>{{ '\\n' }}{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}"
    "{{ '\\n' }}</tool_call>{% endfor %}<|im_end|>{{ '\\n' }}{% set last.role = m.role %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{{ '¶' if last.role == 'tool' else '§' }}{% endif %}"
)
