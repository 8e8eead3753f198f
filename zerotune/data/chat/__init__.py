"""From a conversation to the texts and tokens that are trained on. docs/chats.md states the rules."""
