"""Fetch the images that rows give as URLs, with one request for each URL."""

import functools
import ssl
import threading

from zerotune.data.images import files
from zerotune.errors import first_line
from zerotune.preprocess.fields import BadRow
from zerotune.redaction import without_secrets

_TIMEOUT_SECONDS = 30
_LOCKS = 1024


@functools.cache
def _certificates() -> ssl.SSLContext:
    """Loading them takes longer than most downloads."""
    import httpx2

    return httpx2.create_ssl_context()


def _download(url: str) -> bytes:
    import httpx2

    content = bytearray()
    request = httpx2.stream("GET", url, follow_redirects=True, timeout=_TIMEOUT_SECONDS, verify=_certificates())
    try:
        with request as response:
            if response.is_error:
                raise BadRow(f"cannot be fetched: the server answers {response.status_code}")
            for block in response.iter_bytes():
                content += block
                if len(content) > files.MAX_IMAGE_BYTES:
                    raise BadRow(f"is {files.TOO_MANY_BYTES}")
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise BadRow(f"cannot be fetched: {without_secrets(first_line(error))}") from None
    return bytes(content)


class Downloads:
    """The requests for the images of one file's rows, which several threads make."""

    def __init__(self) -> None:
        # URLs share a fixed number of locks, so that memory does not grow with the data.
        self._locks = [threading.Lock() for _ in range(_LOCKS)]
        self._failures: dict[str, str] = {}

    def lock_of(self, url: str) -> threading.Lock:
        """A thread holds it from looking for the image in the cache until it has put it there."""
        return self._locks[hash(url) % _LOCKS]

    def fetch(self, url: str) -> bytes:
        """The content of a whole image. The caller puts a subject before an error's message."""
        if url in self._failures:
            raise BadRow(self._failures[url])
        try:
            content = _download(url)
            files.decode(content)  # An error page must not get into the cache.
        except BadRow as error:
            self._failures[url] = str(error)
            raise
        return content
