"""Talk to an NDIF server: submit a request, wait for it, retry what may pass, and say plainly what will not."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
import nnsight
import websocket
import zstandard
from nnsight.intervention.backends import remote
from nnsight.intervention.serialization import reduce_block

from vlmscope.anatomy.observing.memory import OUT_OF_MEMORY
from vlmscope.engine.remote import shipping

BACKOFF: Sequence[float] = (1, 2, 4, 8, 15, 30)
"""The seconds before each further attempt."""
_PASSING = re.compile(r"try again|ActorDiedError|ActorUnavailableError", re.IGNORECASE)
_TOO_LARGE = re.compile(rf"{OUT_OF_MEMORY.pattern}|exceeded the execution timeout", re.IGNORECASE)

T = TypeVar("T")
Report = Callable[[str], None]


class RemoteError(OSError):
    """A server could not be reached, refused the request, or failed in running it."""


class TooLargeError(RemoteError):
    """A job ran out of the server's memory or time, so a smaller one may do."""


class Connection:
    def __init__(self, host: bool | str) -> None:
        self.host = (nnsight.CONFIG.API.HOST if host is True else str(host)).rstrip("/")
        address = urlsplit(self.host)
        if address.scheme not in ("http", "https") or not address.hostname or address.username:
            raise ValueError("remote is True, for the server in nnsight's configuration, or 'http://host:port'.")
        self.packages: Collection[str] = ()

    def deployments(self) -> tuple[list[str], list[str]]:
        """Return the keys of the deployed models, and the names of the cold ones, which are deployed on request."""

        def fetch() -> Any:
            return httpx.get(f"{self.host}/status", timeout=90).raise_for_status().json()["deployments"]

        try:
            replicas = self.retried(fetch, BACKOFF[:2])
            cold = [name for name, entry in replicas.items() if entry.get("deployment_level") == "COLD"]
        except (AttributeError, KeyError, TypeError, ValueError):
            raise RemoteError(f"{self.host} answers, but not as an NDIF server does.") from None
        # A replica's name ends in its key, and the rest of its entry may be missing.
        keys = [name.partition("ModelActor:")[2] for name in replicas]
        return [key for key in keys if key], cold

    def backend(self, model_key: str, env: dict[str, str], report: Report = lambda _: None) -> Backend:
        return Backend(self, model_key, env, report)

    def retried(self, attempt: Callable[[], T], waits: Sequence[float], report: Report = lambda _: None) -> T:
        """Make the attempt again after each wait, while its fault may pass.

        That is safe, as a job changes no server.
        """
        for wait in [*waits, None]:
            try:
                return attempt()
            except (remote.RemoteError, httpx.HTTPError, websocket.WebSocketException, OSError) as error:
                fault, passes = self._explained(error)
            # Raised out here, it does not carry the original, whose text may hold the key.
            if not passes or wait is None:
                break
            report(f"retrying in {wait:g} s")
            time.sleep(wait)
        raise fault

    def _explained(self, error: Exception) -> tuple[RemoteError, bool]:
        """Return the error to raise for a failed request, and whether the fault may pass."""
        key = (nnsight.CONFIG.API.APIKEY or "").strip()
        text = (str(error).replace(key, "<key>") if key else str(error)).strip() or type(error).__name__
        answer = getattr(error.__cause__ or error, "response", error)
        status = getattr(answer, "status_code", None)
        if status in (401, 403) or (status == 400 and "API key" in text):
            problem = "refused the API key" if key else "needs an API key"
            return RemoteError(f"{self.host} {problem}. Store one with `nnsight login`, or set NDIF_API_KEY."), False
        if status and status < 500 and status != 429:
            return RemoteError(f"{self.host} refused the request: {text}"), False
        if (
            status
            or error.__cause__
            or not isinstance(error, remote.RemoteError)
            or _PASSING.search(text.splitlines()[-1])
        ):
            advice = "With a store, the same call goes on from the last finished batch."
            return RemoteError(f"Cannot reach a working NDIF server at {self.host}: {text.rstrip('.')}. {advice}"), True
        # What follows a traceback's last frame is the exception itself.
        summary = re.split(r"(?m)^  .*\n", text)[-1].strip()
        fault = (TooLargeError if _TOO_LARGE.search(summary) else RemoteError)(
            f"The job failed on the server. {summary}"
        )
        if summary != text:
            fault.add_note(f"The server's {text}")
        return fault, False


class Backend(remote.RemoteBackend):
    """Sends a block's code, and keeps what it saved in `result`."""

    def __init__(self, connection: Connection, model_key: str, env: dict[str, str], report: Report) -> None:
        super().__init__(model_key, connection.host, env=env)
        self.connection = connection
        self.report = report
        self.verbose = False
        self.display.enabled = False
        self.result: dict[str, Any] = {}

    def __call__(self, tracer: Any) -> None:
        block = reduce_block(tracer.node, tracer.info.frame.f_globals, dict(tracer.info.frame.f_locals))
        payload = shipping.dumps((tracer, block), self.connection.packages)
        self._payload = zstandard.compress(payload) if self.compress else payload
        self.connection.retried(lambda: remote.RemoteBackend.__call__(self, tracer), BACKOFF, self.report)

    def _serialize(self, tracer: Any) -> bytes:
        return self._payload

    def _push(self, result: dict[str, Any], tracer: Any) -> None:
        self.result = result

    def note(self, response: Any) -> bool:
        status = response.status.value
        if status not in ("LOG", "COMPLETED", "ERROR"):
            self.report("running" if status == "RUNNING" else "queued")
        return super().note(response)
