"""Keep keys and passwords out of messages and records."""

import re
from typing import Any

HIDDEN = "***"
_URL = re.compile(r"://\S*")
"""From the end of the scheme on."""
_USER_INFO = re.compile(r"(?<=://)[^/]*@")
_PUNCTUATION = ".,:;)'\""
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_CREDENTIAL_KEY = re.compile(r"(^|_)(api_?key|access_key|token|secret|password|passwd|credentials?)$", re.IGNORECASE)


def _public_part(url: re.Match[str]) -> str:
    address, has_query, query = _USER_INFO.sub(f"{HIDDEN}@", url[0]).partition("?")
    if not has_query:
        return address
    # In a message, punctuation after a URL belongs to the sentence and is kept.
    end_of_sentence = query[len(query.rstrip(_PUNCTUATION)) :]
    return f"{address}?{HIDDEN}{end_of_sentence}"


def without_secrets(text: str) -> str:
    """The text without any URL's password or query, which may be signed, and without any Hugging Face token."""
    return _HUB_TOKEN.sub(HIDDEN, _URL.sub(_public_part, text))


def without_credentials(value: Any) -> Any:
    """A JSON value without what its keys call a key, a token or a password, at any depth."""
    if isinstance(value, dict):
        public = {}
        for key, inner in value.items():
            is_credential = inner and _CREDENTIAL_KEY.search(key)
            if not is_credential:
                public[key] = without_credentials(inner)
        return public
    if isinstance(value, list):
        return list(map(without_credentials, value))
    if isinstance(value, str):
        return without_secrets(value)
    return value
