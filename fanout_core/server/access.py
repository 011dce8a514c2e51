"""Who may ask: the bearer tokens, the browser's cookie, and keeping other sites out."""

import hmac
import ipaddress
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.requests import Request

from fanout_core.server.guesses import Guesses

COOKIE = "fanout_session"
SESSION_SECONDS = 12 * 3600  # A working day.

_PUBLIC = {"/", "/healthz", "/readyz", "/session"}
_ONLY_READS = re.compile(r"/tasks/[^/]+/compare")  # It is posted a file, and stores nothing.


@dataclass(frozen=True)
class Token:
    secret: bytes = field(repr=False)
    read_only: bool = False

    def matches(self, given: bytes) -> bool:
        # Comparing digests hides the token's length too.
        return hmac.compare_digest(self._sign(b"token " + given), self._sign(b"token " + self.secret))

    def session(self, expires: int) -> str:
        """A cookie's value. It is signed with the token, so every replica accepts it and a new token voids it."""
        return f"{expires}.{self._sign(b'session %d' % expires).hex()}"

    def _sign(self, message: bytes) -> bytes:
        return hmac.digest(self.secret, message, "sha256")


class Access:
    """With no token everyone is signed in, and only loopback names are answered."""

    def __init__(self, token: str | None, read_token: str | None = None) -> None:
        self.token_required = token is not None
        self._tokens = [
            Token(secret.encode(errors="surrogateescape"), read_only)
            for secret, read_only in ((token, False), (read_token, True))
            if secret is not None
        ]
        self._guesses = Guesses()

    async def token_for(self, request: Request, given: bytes) -> Token | None:
        return await self._find(request, given, lambda token: token.matches(given))

    async def token_of(self, request: Request) -> Token | None:
        """The token that the request's header or cookie proves."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return await self.token_for(request, given.strip().encode("latin-1"))
        cookie = re.fullmatch(r"([0-9]{1,12})\.[0-9a-f]{64}", request.cookies.get(own_cookie(request), ""))
        if cookie is None or (expires := int(cookie[1])) < time.time():
            return None
        value = cookie[0]
        return await self._find(request, value, lambda token: hmac.compare_digest(value, token.session(expires)))

    async def refusal(self, request: Request, path: str) -> tuple[int, str] | None:
        """The status and the reason, if the request must not be answered."""
        # A site can point its own name at 127.0.0.1, and the browser then takes this server for part of that site.
        if not self.token_required and not _names_loopback(request.headers.get("host", "")):
            return 403, "without FANOUT_API_TOKEN, this server answers only as localhost or a loopback address"
        if _from_another_site(request) and not (path == "/" and request.method == "GET"):
            return 403, "requests from another site are refused"
        # Prometheus asks a pod directly. An ingress would show the queues' names and the spending to anyone.
        scraped = path == "/metrics" and not ("x-forwarded-for" in request.headers or "forwarded" in request.headers)
        if scraped or path in _PUBLIC or path.startswith("/static/") or not self.token_required:
            return None
        if (token := await self.token_of(request)) is None:
            return 401, "sign in, or send the API token as `Authorization: Bearer TOKEN`"
        if token.read_only and request.method not in ("GET", "HEAD") and not _ONLY_READS.fullmatch(path):
            return 403, "this token may only read"
        return None

    async def _find(self, request: Request, given: object, fits: Callable[[Token], bool]) -> Token | None:
        if not self.token_required:
            return None
        await self._guesses.wait(request)
        found = next(filter(fits, self._tokens), None)
        if found is None:
            self._guesses.count(request, given)
        return found


def own_cookie(request: Request) -> str:
    """The cookie's name. A browser shares cookies among the ports of a host, and each may be another Fanout."""
    port = re.search(r":([0-9]{1,5})\Z", request.headers.get("host", ""))
    return f"{COOKIE}_{port[1]}" if port else COOKIE


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _names_loopback(host: str) -> bool:
    name = re.sub(r":[0-9]*\Z", "", host).strip("[]").lower()
    return name == "localhost" or is_loopback(name)


def _from_another_site(request: Request) -> bool:
    # "same-site" is refused too: another port of localhost is one, and SameSite cookies are sent to it.
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    # Browsers send that header only over HTTPS and to loopback.
    origin = request.headers.get("origin")
    own = (request.headers.get("host"), request.headers.get("x-forwarded-host"))
    return origin is not None and origin.partition("://")[2] not in own
