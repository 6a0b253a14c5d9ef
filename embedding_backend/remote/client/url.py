"""A store's URL. It may hold a password, so no message here repeats any of what was typed."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from embedding_backend.base.errors import InputError

STORE = "CTRSERVE_STORE"
PASSWORD = "CTRSERVE_STORE_PASSWORD"
DEFAULT_PORT = 6379

_FORM = "valkey://[USER:PASSWORD@]HOST[:PORT][,HOST:PORT...], or valkeys://... for TLS"
# Up to the last "@" is the login, so most passwords need no escaping.
_URL = re.compile(
    r"(?P<scheme>valkey|redis)(?P<tls>s?)://(?:(?P<login>.*)@)?(?P<hosts>[^/?@]+)"
    r"(?:/(?P<database>\d{0,5}))?(?:\?(?P<query>.*))?",
    re.ASCII | re.IGNORECASE,
)
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]{1,253}))(?::(\d{1,5}))?", re.ASCII | re.I)
_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")  # named as in valkey-py
_CHECK_HOSTNAME = "ssl_check_hostname"


@dataclass(frozen=True, order=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class StoreUrl:
    """A parsed URL of a store. As text it shows neither the login nor the options."""

    seeds: tuple[Address, ...]  # any one that answers tells of the cluster's other nodes
    database: int
    tls: dict[str, str | bool] | None
    username: str | None = field(repr=False)
    password: str | None = field(repr=False)

    def __str__(self) -> str:
        scheme = "valkey" if self.tls is None else "valkeys"
        path = f"/{self.database}" if self.database else ""
        return f"{scheme}://{','.join(map(str, self.seeds))}{path}"


def parse_url(text: str) -> StoreUrl:
    """Parse a store's URL. The password is the URL's, or else that in CTRSERVE_STORE_PASSWORD."""
    found = _URL.fullmatch(text.strip()) if isinstance(text, str) else None
    if not found:
        raise InputError(f"the store's URL must be {_FORM}")
    user, colon, secret = (found["login"] or "").partition(":")
    from_environment = os.environ.get(PASSWORD, "").rstrip("\r\n")
    if not colon and not from_environment:  # as valkey-cli reads it
        user, secret = "", user
    if found["query"] and not found["tls"]:
        raise InputError("the store's URL takes options only for TLS, which needs valkeys://")
    return StoreUrl(
        tuple(map(_address, found["hosts"].split(","))),
        int(found["database"] or 0),
        _tls_options(found["query"] or "") if found["tls"] else None,
        unquote(user) or None,
        unquote(secret) or from_environment or None,
    )


def _address(text: str) -> Address:
    found = _HOST.fullmatch(text.strip())
    if found:
        port = int(found[3] or DEFAULT_PORT)
        if 0 < port < 1 << 16:
            return Address(found[1] or found[2], port)
    raise InputError(f"the store's URL has a bad host or port; it must be {_FORM}")


def _tls_options(query: str) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {_CHECK_HOSTNAME: True}
    for pair in filter(None, query.split("&")):
        name, _, value = map(unquote, pair.partition("="))
        if name in _FILES:
            path = Path(value).expanduser().absolute()
            if not path.is_file():
                raise InputError(f"{name} in the store's URL names no file")
            options[name] = str(path)
        elif name == _CHECK_HOSTNAME and value.lower() in ("true", "false"):
            options[name] = value.lower() == "true"
        else:
            raise InputError(
                f"the options in a store's URL are {', '.join(f'{n}=FILE' for n in _FILES)} and "
                f"{_CHECK_HOSTNAME}=true|false"
            )
    if "ssl_keyfile" in options and "ssl_certfile" not in options:
        raise InputError("ssl_keyfile in the store's URL needs ssl_certfile")
    return options
