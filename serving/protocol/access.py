"""Who may call what: keys, TLS, and the flags that make Triton enforce them.

Clients and probes import this module, so it uses the standard library only.
"""

import os
import re
import ssl
from pathlib import Path

from embedding_backend.base.errors import InputError
from serving.protocol.settings import Settings

# Each holds a key; with _FILE appended, it names a file that holds one.
API_KEY = "CTRSERVE_API_KEY"
ADMIN_KEY = "CTRSERVE_ADMIN_KEY"
TLS_CA = "CTRSERVE_TLS_CA"  # for clients: the file of certificates that vouch for the server's

API_HEADER = "api-key"
ADMIN_HEADER = "admin-key"

_ADMIN_APIS = "model-repository,shared-memory,logging,trace"
_KEY = re.compile(r"[A-Za-z0-9._~+/=-]{8,256}")


def read_key(variable: str) -> str | None:
    """Read the key in `variable`, or in the file that `variable`_FILE names."""
    text, file = os.environ.get(variable), os.environ.get(f"{variable}_FILE")
    if text is not None and file is not None:
        raise InputError(f"set {variable} or {variable}_FILE, not both")
    if file is not None:
        return checked_key(read_file(Path(file), f"{variable}_FILE").decode(errors="replace"), file)
    # An empty one is refused, not ignored: a secret that failed to arrive must not open the server.
    return None if text is None else checked_key(text, variable)


def checked_key(text: str, origin: str) -> str:
    """Strip a key of white space, and refuse a malformed one without repeating it."""
    if not _KEY.fullmatch(text.strip()):
        raise InputError(f"the key in {origin} must be 8 to 256 letters, digits or any of ._~+/=-")
    return text.strip()


def trusted_roots(given: Path | None = None) -> bytes | None:
    """Read the certificates that a gRPC client trusts; None means a connection without TLS."""
    if given is not None:
        return read_file(given, "tls_ca")
    name = os.environ.get(TLS_CA)
    return read_file(Path(name), TLS_CA) if name else None


def read_file(path: Path, origin: str) -> bytes:
    """Read a file. An error names `origin`, the flag or variable that gave its path."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path} ({origin}): {error.strerror}") from error


def key_headers(header: str, key: str | None, protocol: str) -> dict[str, str]:
    """Return the headers that carry a key, if there is one, as Triton expects for the protocol."""
    prefix = "triton-grpc-protocol-" if protocol == "grpc" else ""
    return {prefix + header: key} if key else {}


def triton_flags(settings: Settings, admin_key: str) -> list[str]:
    """Return the flags that make Triton require the keys, and use TLS for gRPC."""
    rules = [f"{_ADMIN_APIS}:{ADMIN_HEADER}={admin_key}"]
    if settings.api_key:
        rules.append(f"inference:{API_HEADER}={settings.api_key}")
    flags = [f"--http-restricted-api={rule}" for rule in rules]
    flags += [f"--grpc-restricted-protocol={rule}" for rule in rules]
    if settings.tls:
        chain, key = settings.tls.chain, settings.tls.key
        _check_certificate(chain, key)
        flags += ["--grpc-use-ssl=true", f"--grpc-server-cert={chain}", f"--grpc-server-key={key}"]
    return flags


def _check_certificate(chain: Path, key: Path) -> None:
    """Refuse a bad certificate or key, for which Triton would say only that the port is in use."""
    read_file(chain, "--tls-cert")
    read_file(key, "--tls-key")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
    except ssl.SSLError as error:
        raise InputError(
            f"{chain} and {key} must be a PEM certificate and its own key, with no password"
        ) from error
