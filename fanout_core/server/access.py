"""Who may ask: the bearer token, the browser's cookie, and keeping other sites out."""

import hmac
import ipaddress
import re
import time

from starlette.requests import Request

COOKIE = "fanout_session"
SESSION_SECONDS = 12 * 3600  # A working day.

_PUBLIC = {"/", "/healthz", "/readyz", "/metrics", "/session"}


class Access:
    """With no token everyone is signed in, and only loopback names are answered."""

    def __init__(self, token: str | None) -> None:
        self.token_required = token is not None
        self._token = (token or "").encode(errors="surrogateescape")

    def is_token(self, given: bytes) -> bool:
        # Comparing digests hides the token's length too.
        return hmac.compare_digest(self._sign(b"token " + given), self._sign(b"token " + self._token))

    def session(self, expires: int) -> str:
        """A cookie's value. It is signed with the token, so every replica accepts it and a new token voids it."""
        return f"{expires}.{self._sign(b'session %d' % expires).hex()}"

    def signed_in(self, request: Request) -> bool:
        if not self.token_required:
            return True
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self.is_token(given.strip().encode("latin-1"))
        cookie = re.fullmatch(r"([0-9]{1,12})\.[0-9a-f]{64}", request.cookies.get(COOKIE, ""))
        if cookie is None or int(cookie[1]) < time.time():
            return False
        return hmac.compare_digest(cookie[0], self.session(int(cookie[1])))

    def refusal(self, request: Request, path: str) -> tuple[int, str] | None:
        """The status and the reason, if the request must not be answered."""
        # A site can point its own name at 127.0.0.1, and the browser then takes this server for part of that site.
        if not self.token_required and not _names_loopback(request.headers.get("host", "")):
            return 403, "without FANOUT_API_TOKEN, this server answers only as localhost or a loopback address"
        if _from_another_site(request) and not (path == "/" and request.method == "GET"):
            return 403, "requests from another site are refused"
        if path in _PUBLIC or path.startswith("/static/") or self.signed_in(request):
            return None
        return 401, "sign in, or send the API token as `Authorization: Bearer TOKEN`"

    def _sign(self, message: bytes) -> bytes:
        return hmac.digest(self._token, message, "sha256")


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
