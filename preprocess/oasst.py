"""OpenAssistant's message trees: nested under `replies`, or one message per row with a `parent_id`."""

from collections import OrderedDict

from .fields import BadRow, Dropped, Format, Message, Row, as_number, is_blank, required, text
from .turns import from_json, message

_REMEMBERED = 20_000
"""A reply's parent must be among this many messages above it, so that memory does not grow with the file."""
_DEEPEST = 200
"""Each reply is an example with its whole history, so a chain's tokens grow with the square of its length."""


class _Trees:
    """Makes an example of each assistant message that is the best reply to its parent, or is not ranked."""

    def __init__(self) -> None:
        self.paths: OrderedDict[str, list[Message] | None] = OrderedDict()
        """For each recent message, the conversation that ends with it, or None if it is in a deleted branch."""

    def _remember(self, node: Row, path: list[Message] | None) -> None:
        self.paths[str(node.get("message_id"))] = path
        if len(self.paths) > _REMEMBERED:
            self.paths.popitem(last=False)

    def _examples(self, node: Row, before: list[Message] | None) -> list[Row]:
        """The examples of a message and its replies. `before` leads up to it, and is None in a deleted branch."""
        role = required(node, "role")
        if role == "prompter":
            role = "user"
        turn = message({"role": role, "content": text(node, "text")}, "role")
        if before and len(before) >= _DEEPEST:
            raise BadRow(f"a conversation of the tree is over the limit of {_DEEPEST} messages")

        # A table holds these flags as text, and JSON as booleans.
        is_spam = str(node.get("deleted")).lower() == "true" or str(node.get("review_result")).lower() == "false"
        path = None
        if before is not None and not is_spam:
            path = [*before, turn]
        self._remember(node, path)

        replies = from_json(node.get("replies"), "replies") or []
        if not isinstance(replies, list) or not all(isinstance(reply, dict) for reply in replies):
            raise BadRow("field 'replies' is not a list of messages")
        is_best = is_blank(node.get("rank")) or as_number(node["rank"], "rank") == 0
        examples = []
        if path and before and role == "assistant" and is_best:
            examples.append({"prompt": before, "completion": [turn]})
        for reply in replies:
            examples += self._examples(reply, path)
        return examples

    def __call__(self, row: Row) -> list[Row]:
        if "role" not in row:  # A row that is a whole tree keeps its root message under `prompt`.
            row = from_json(required(row, "prompt"), "prompt")
            if not isinstance(row, dict):
                raise BadRow("field 'prompt' is not the root of a message tree")
        before: list[Message] | None = []
        if not is_blank(row.get("parent_id")):
            parent = str(row["parent_id"])
            if parent not in self.paths:
                raise BadRow("field 'parent_id' names no message above it: a tree's messages must follow their parents")
            before = self.paths[parent]
        examples = self._examples(row, before)
        if not examples:
            raise Dropped("no_best_reply")
        return examples


_OPTIONAL: dict[str, tuple[str, ...]] = dict.fromkeys(("parent_id", "replies", "rank", "deleted", "review_result"), ())
FORMAT = Format(
    "oasst",
    _Trees(),
    required={"message_id": (), "role": (), "text": ()},
    optional=_OPTIONAL,
    accepts=lambda columns: "parent_id" in columns or "replies" in columns,
    has_memory=True,
)
TREES = Format("oasst_trees", _Trees(), required={"message_tree_id": (), "prompt": ()}, has_memory=True)
