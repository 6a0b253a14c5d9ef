"""TLS connections from the supervisor to its own Triton's gRPC port.

The certificate is for another name and from an issuer unknown here, and its file may have been
replaced since Triton read it. So the supervisor trusts whichever one the port presents.
"""

import socket
import ssl
from typing import Any

from serving.protocol.settings import Settings

_NAME_KINDS = ("DNS", "IP Address", "commonName")  # gRPC reads the last only if it is alone.


def connect(settings: Settings, timeout: float, trusted: str | None = None) -> ssl.SSLSocket:
    """Open a connection. The certificate is checked only if one is given as `trusted`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.set_alpn_protocols(["h2"])
    if trusted is None:
        context.verify_mode = ssl.CERT_NONE
    else:
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.load_verify_locations(cadata=trusted)
    with socket.create_connection((settings.local_host, settings.grpc_port), timeout) as link:
        return context.wrap_socket(link)


def presented_certificate(settings: Settings, timeout: float) -> tuple[str, str]:
    """Return the port's certificate as PEM, and a host name that it is valid for."""
    with connect(settings, timeout) as link:
        certificate = ssl.DER_cert_to_PEM_cert(link.getpeercert(binary_form=True) or b"")
    with connect(settings, timeout, certificate) as link:  # Python parses only a checked one.
        fields: Any = link.getpeercert()
    names = [*fields.get("subjectAltName", ()), *(part[0] for part in fields["subject"])]
    name = next((value for kind, value in names if kind in _NAME_KINDS), settings.local_host)
    return certificate, name.replace("*", "any")
