"""Keep keys and passwords out of messages and records."""

import re
from typing import Any

HIDDEN = "***"
_USER_INFO = re.compile(r"(?<=://)[^\s/]*@")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s]*?(?=[.,:;)'\"]*(\s|$))")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_CREDENTIAL_KEY = re.compile(r"(^|_)(api_?key|access_key|token|secret|password|passwd|credentials?)$", re.IGNORECASE)


def without_secrets(text: str) -> str:
    """The text without any URL's password or query, which may be signed, and without any Hugging Face token."""
    text = _USER_INFO.sub(f"{HIDDEN}@", text)
    text = _QUERY.sub(rf"\1{HIDDEN}", text)
    return _HUB_TOKEN.sub(HIDDEN, text)


def without_credentials(value: Any) -> Any:
    """A JSON value without what its keys call a key, a token or a password, at any depth."""
    if isinstance(value, dict):
        return {
            key: HIDDEN if inner and _CREDENTIAL_KEY.search(key) else without_credentials(inner)
            for key, inner in value.items()
        }
    if isinstance(value, list):
        return list(map(without_credentials, value))
    return without_secrets(value) if isinstance(value, str) else value
