"""A private issuer and a certificate for loopback, named as in a Kubernetes TLS Secret."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


def tls_files(host=None, days_left=1):
    """With `host`, the certificate is for that name instead."""
    issuer_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)

    def certificate(subject, public_key, extension):
        issuer, name = (x509.Name.from_rfc4514_string(f"CN={n}") for n in ("issuer", subject))
        serial = x509.random_serial_number()
        valid = (now - day, now + days_left * day)
        builder = x509.CertificateBuilder(issuer, name, public_key, serial, *valid)
        signed = builder.add_extension(extension, critical=True).sign(issuer_key, hashes.SHA256())
        return signed.public_bytes(PEM).decode()

    loopback = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    names = x509.SubjectAlternativeName([x509.DNSName(host) if host else loopback])
    plain = (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return {
        "ca.crt": certificate("issuer", issuer_key.public_key(), x509.BasicConstraints(True, None)),
        "tls.crt": certificate("server", key.public_key(), names),
        "tls.key": key.private_bytes(PEM, *plain).decode(),
    }
