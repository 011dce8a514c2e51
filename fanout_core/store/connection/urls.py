"""From a database URL, as providers and other clients write it, to libpq's parameters. No error shows a value."""

import os
import re
import ssl
from pathlib import Path
from urllib.parse import unquote

import psycopg2
from psycopg2.extensions import parse_dsn

from fanout_core.model.errors import InvalidInput

# As in libpq, a ? before the @ belongs to the password.
_URL = re.compile(r"(?:jdbc:)?postgres(?:ql)?(?:\+\w+)?://((?:[^@/]*@)?[^?]*)\??(.*)", re.S)
_HOST_AND_PORT = re.compile(r"(?:\[(.+)\]|([^/@:]+))(?::(\d+))?")
_BAD_ESCAPE = re.compile("%(?![0-9a-fA-F]{2})|%00")

# These tune another client's pool, statement cache or default schema. Fanout prepares nothing and names its schema.
_OTHER_CLIENTS = {
    "connection_limit",
    "currentSchema",
    "default_query_exec_mode",
    "max_connection_lifetime",
    "max_idle_connection_lifetime",
    "pgbouncer",
    "pool_max_conns",
    "pool_timeout",
    "prepared_statement_cache_size",
    "prepareThreshold",
    "schema",
    "socket_timeout",
    "statement_cache_size",
    "supa",
    "uselibpqcompat",
    "workaround",
}
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_SSL_SYNONYMS = {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable"}
# Where Debian and Alpine, and Red Hat, keep theirs, for a Python that was built to look elsewhere.
_USUAL_AUTHORITIES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


def libpq_parameters(url: str) -> dict[str, str]:
    """Read a URL, or raise InvalidInput that names the parameter at fault, if one is."""
    if not (found := _URL.fullmatch(url.strip())):
        raise _malformed()
    parameters = _address(found[1])
    try:
        _add_query(parameters, found[2])
    except InvalidInput:
        if "@" in found[2]:  # What looks like a parameter's name may be a part of the password.
            raise _malformed() from None
        raise
    if "," in parameters.get("host", "") + parameters.get("hostaddr", "") and "PGTARGETSESSIONATTRS" not in os.environ:
        parameters.setdefault("target_session_attrs", "read-write")  # libpq would settle for a standby.
    _find_authorities(parameters)
    return parameters


def _malformed() -> InvalidInput:
    return InvalidInput(
        "the database URL must look like postgresql://user:password@host:5432/name, "
        "with any of @ / ? % in the password percent-encoded"
    )


def _refused(name: str, reason: str) -> InvalidInput:
    return InvalidInput(f"the database URL's parameter {name!r:.60} {reason}")


def _address(text: str) -> dict[str, str]:
    try:
        parts: dict[str, str] = parse_dsn(f"postgresql://{text}")
    except (psycopg2.Error, ValueError):
        raise _malformed() from None  # libpq's message quotes the URL.
    # An unescaped @ or / spills the password into fields that error messages show.
    if "@" in parts.get("host", "")[1:] + parts.get("dbname", "") or not _are_ports(parts.get("port", "")):
        raise _malformed()
    return parts


def _are_ports(text: str) -> bool:
    return bool(re.fullmatch("[0-9,]*", text))


def _add_query(parameters: dict[str, str], query: str) -> None:
    hosts: list[str] = []
    modes: dict[str, str] = {}
    for pair in filter(None, query.split("&")):
        name, equals, escaped = pair.partition("=")
        if not equals:
            raise _malformed()
        name, value = unquote(name), unquote(escaped)
        if _BAD_ESCAPE.search(escaped):
            raise _refused(name, "has a % that must be written %25")
        if name == "host":
            hosts += value.split(",")
        elif name in ("ssl", "sslmode"):
            modes[name] = _SSL_SYNONYMS.get(value.lower(), value)
            if modes[name] not in _SSL_MODES:
                raise _refused(name, f"must be one of {', '.join(_SSL_MODES)}")
        elif name == "sslaccept":
            if value != "accept_invalid_certs":
                raise _refused(name, "is Prisma's own; write sslmode=verify-full, and sslrootcert for its sslcert")
        elif name == "port" and not _are_ports(value):
            raise _refused(name, "must be a number")
        elif _known_to_libpq(name):
            parameters[name] = value
        elif name not in _OTHER_CLIENTS:
            raise _refused(name, "is not one that libpq knows; correct it or leave it out")
    if modes:
        parameters["sslmode"] = modes.get("sslmode") or modes["ssl"]
    if hosts:
        _add_hosts(parameters, hosts)


def _known_to_libpq(name: str) -> bool:
    try:
        return name.isidentifier() and bool(parse_dsn(f"postgresql://?{name}=1"))
    except (psycopg2.Error, ValueError):
        return False


def _add_hosts(parameters: dict[str, str], hosts: list[str]) -> None:
    """SQLAlchemy repeats `host`, with a port in each. A socket's folder or a bare IPv6 address is taken whole."""
    parts = [_HOST_AND_PORT.fullmatch(host) for host in hosts]
    names = [(part[1] or part[2]) if part else host for part, host in zip(parts, hosts, strict=True)]
    parameters["host"] = ",".join(names)
    if any(ports := [part and part[3] for part in parts]):
        if "," in (default := parameters.get("port", "")):
            raise _refused("port", "lists ports, and so does 'host'")
        parameters["port"] = ",".join(port or default for port in ports)


def _find_authorities(parameters: dict[str, str]) -> None:
    """Name the system's certificates by their file: the OpenSSL in psycopg2's wheel looks where that was built."""
    authorities = parameters.get("sslrootcert") or os.environ.get("PGSSLROOTCERT")
    mode = parameters.get("sslmode") or os.environ.get("PGSSLMODE")
    if authorities == "system":
        if mode not in (None, "verify-full"):  # Anyone can have a public authority's certificate, for another name.
            raise _refused("sslrootcert", "may be 'system' only with sslmode=verify-full")
    elif authorities or mode != "verify-full" or _has_own_authorities(parameters):
        return
    files = filter(None, (ssl.get_default_verify_paths().cafile, *_USUAL_AUTHORITIES))
    if not (file := next((each for each in files if Path(each).is_file()), None)):
        raise _refused("sslrootcert", "must name a file, since this system's certificates were not found")
    parameters.update(sslrootcert=file, sslmode="verify-full")


def _has_own_authorities(parameters: dict[str, str]) -> bool:
    """Whether libpq may find some by itself, in a service's entry or in its default file."""
    if "service" in parameters or "PGSERVICE" in os.environ:
        return True
    return os.path.exists(os.path.expanduser("~/.postgresql/root.crt"))  # noqa: PTH110, PTH111  # These never raise.
