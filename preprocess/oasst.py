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

    def _examples(self, node: Row, before: list[Message] | None) -> list[Row]:
        role = "user" if required(node, "role") == "prompter" else node["role"]
        turn = message({"role": role, "content": text(node, "text")}, "role")
        if before and len(before) >= _DEEPEST:
            raise BadRow(f"a conversation of the tree is over the limit of {_DEEPEST} messages")
        is_spam = str(node.get("deleted")).lower() == "true" or str(node.get("review_result")).lower() == "false"
        path = self.paths[str(node.get("message_id"))] = None if is_spam or before is None else [*before, turn]
        if len(self.paths) > _REMEMBERED:
            self.paths.popitem(last=False)
        replies = from_json(node.get("replies"), "replies") or []
        if not isinstance(replies, list) or not all(isinstance(reply, dict) for reply in replies):
            raise BadRow("field 'replies' is not a list of messages")
        is_best = is_blank(node.get("rank")) or as_number(node["rank"], "rank") == 0
        own = [{"prompt": before, "completion": [turn]}] if path and before and role == "assistant" and is_best else []
        return own + [example for reply in replies for example in self._examples(reply, path)]

    def __call__(self, row: Row) -> list[Row]:
        if "role" not in row and not isinstance(row := from_json(required(row, "prompt"), "prompt"), dict):
            raise BadRow("field 'prompt' is not the root of a message tree")
        parent = None if is_blank(row.get("parent_id")) else str(row["parent_id"])
        if parent and parent not in self.paths:
            raise BadRow("field 'parent_id' names no message above it: a tree's messages must follow their parents")
        if examples := self._examples(row, self.paths[parent] if parent else []):
            return examples
        raise Dropped("no_best_reply")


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
