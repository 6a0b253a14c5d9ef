"""A private issuer and a certificate for loopback, named as in a Kubernetes TLS Secret."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


def tls_files():
    issuer_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)

    def certificate(subject, public_key, extension):
        issuer, name = (x509.Name.from_rfc4514_string(f"CN={n}") for n in ("issuer", subject))
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(issuer, name, public_key, serial, now - day, now + day)
        signed = builder.add_extension(extension, critical=True).sign(issuer_key, hashes.SHA256())
        return signed.public_bytes(PEM).decode()

    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    plain = (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return {
        "ca.crt": certificate("issuer", issuer_key.public_key(), x509.BasicConstraints(True, None)),
        "tls.crt": certificate("server", key.public_key(), loopback),
        "tls.key": key.private_bytes(PEM, *plain).decode(),
    }
