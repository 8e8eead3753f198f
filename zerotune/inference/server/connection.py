"""HTTP requests to a server that may be starting, restarting or gone."""

import asyncio
import ipaddress
import os
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import TypeVar

import httpx2
from pydantic import BaseModel, ValidationError

from zerotune import console
from zerotune.errors import UserError, first_line
from zerotune.formats import Json
from zerotune.redaction import HIDDEN

T = TypeVar("T")
Shape = TypeVar("Shape", bound=BaseModel)

API_KEY_VARIABLE = "ZEROTUNE_SAMPLER_API_KEY"
MODELS = "/v1/models"
"""Every server answers this at once, however busy its GPU is."""

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
_LONGEST_PATIENCE = 30.0
_QUOTED_CHARACTERS = 400
_TRANSIENT = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)


class Unavailable(Exception):
    """A failure that a later attempt may not have."""


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _api_key() -> str:
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):  # The HTTP library's own error would quote the key.
        raise UserError(f"{API_KEY_VARIABLE} has a character that an HTTP header cannot hold.")
    return key


class Connection:
    """One server. All coroutines must run on the same event loop."""

    def __init__(self, url: str, timeout: float) -> None:
        """`timeout` is how many seconds the server may stay away."""
        try:
            parsed = httpx2.URL(url)
        except httpx2.InvalidURL as error:
            raise UserError(f"--sampler_url is not valid: {first_line(error)}") from None
        key = _api_key()
        self.timeout = timeout
        self.patience = min(timeout / 4, _LONGEST_PATIENCE)
        """How long a server that is alive may take to accept a connection, or to list its models."""
        # OpenAI's clients are given the address with /v1, and so users will often add it.
        root = parsed.path.rstrip("/").removesuffix("/v1")
        self.address = str(parsed.copy_with(userinfo=b"", path=root)).rstrip("/")
        """It has no credentials, and so may be printed."""
        self.secrets = [secret for secret in (key, parsed.password) if secret]
        self.waiting = 0
        """How many operations are being retried."""

        headers = {}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        login = None
        if parsed.userinfo and parsed.username != HIDDEN:  # A URL from a run's record has lost its credentials.
            login = (parsed.username, parsed.password)
        self.client = httpx2.AsyncClient(
            headers=headers,
            auth=login,
            trust_env=not _is_this_machine(parsed.host),
            # A completion may wait in the server's queue for any length of time, so reading has no limit.
            timeout=httpx2.Timeout(None, connect=self.patience),
            # The server does the queueing. A kept connection could be one that the server is just closing.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def quote(self, response: httpx2.Response) -> str:
        """A response on one line, for a message."""
        text = response.text
        for secret in self.secrets:
            text = text.replace(secret, HIDDEN)
        text = " ".join(text.split())
        return f"{response.request.url.path} answered {response.status_code}: {text[:_QUOTED_CHARACTERS]}"

    async def _status_of(self, path: str) -> int | None:
        """None if the server does not answer promptly."""
        try:
            response = await self.client.get(self.address + path, timeout=self.patience)
        except httpx2.RequestError:
            return None
        return response.status_code

    async def _watched(self, request: httpx2.Request) -> httpx2.Response:
        """Wait for the response as long as the server is alive. A frozen or unplugged one closes no connection."""
        sending = asyncio.create_task(self.client.send(request))
        try:
            while not sending.done():
                await asyncio.wait([sending], timeout=self.patience)
                if not sending.done() and await self._status_of(MODELS) is None and not sending.done():
                    raise Unavailable("it has stopped answering")
            return sending.result()
        except httpx2.RequestError as error:
            raise Unavailable(first_line(error)) from None
        finally:
            sending.cancel()

    async def send(self, path: str, body: Json | None = None) -> httpx2.Response:
        """GET, or POST if there is a body. The response may be a refusal, but not a passing failure."""
        method = "GET" if body is None else "POST"
        response = await self._watched(self.client.build_request(method, self.address + path, json=body))
        status = response.status_code
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            # The response is not quoted, because it may repeat the credentials in another encoding.
            raise UserError(
                f"the server at {self.address} refuses access to {path} with status {status}. "
                f"Put its API key in the environment variable {API_KEY_VARIABLE}, or give --sampler_url with "
                "its password, which a run does not store."
            )
        if status in _TRANSIENT:
            raise Unavailable(self.quote(response))
        # vLLM has the same status for an engine that is dying as for an adapter that it cannot load.
        if status == HTTPStatus.INTERNAL_SERVER_ERROR and await self._status_of("/health") != HTTPStatus.OK:
            raise Unavailable(self.quote(response))
        return response

    def require_success(self, response: httpx2.Response, way_out: str) -> None:
        """Raise a UserError if the server has refused the request."""
        if not response.is_success:
            raise UserError(f"the server at {self.address} refused a request ({self.quote(response)}). {way_out}")

    def read(self, response: httpx2.Response, shape: type[Shape], way_out: str) -> Shape:
        """The body of a response that must have succeeded, and must have this shape."""
        self.require_success(response, way_out)
        try:
            return shape.model_validate_json(response.content)
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(map(str, problem["loc"])) or "body"
            raise UserError(
                f"the server at {self.address} sent a response to {response.request.url.path} that zerotune cannot "
                f"use ({field}: {problem['msg']}). docs/servers.md names the servers and versions that it follows."
            ) from None

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat the attempt, with exponential backoff, until it has been failing for `timeout` seconds."""
        try:
            return await attempt()
        except Unavailable as error:
            if not self.waiting:
                console.notice(
                    f"the server at {self.address} is not available ({error}). Retrying for {self.timeout:g} seconds"
                )
        deadline = time.monotonic() + self.timeout
        pause = _FIRST_PAUSE
        self.waiting += 1
        try:
            while True:
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE, self.patience)
                try:
                    return await attempt()
                except Unavailable as error:
                    if time.monotonic() > deadline:
                        raise UserError(
                            f"the server at {self.address} has not been available for {self.timeout:g} seconds "
                            f"({error}). Start it and run the same command again, or raise --sampler_timeout."
                        ) from None
        finally:
            self.waiting -= 1
