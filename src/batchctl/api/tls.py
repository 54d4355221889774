"""The server's side of TLS."""

import ssl
import stat
from pathlib import Path

import grpc

from batchctl import units
from batchctl.app.config.settings import Settings
from batchctl.errors import CannotServe

_LARGEST_FILE = 4 * 1024 * 1024  # A bundle of all public authorities has a quarter of a megabyte.


def credentials(settings: Settings) -> grpc.ServerCredentials | None:
    """For the gRPC port, or None without TLS. OpenSSL tries the files first, as gRPC's own error names no cause."""
    if not settings.tls_cert or not settings.tls_key:
        return None
    cert = _read("tls_cert", settings.tls_cert)
    key = _read("tls_key", settings.tls_key)
    client_ca = _read("tls_client_ca", settings.tls_client_ca) if settings.tls_client_ca else None
    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    for name in ("tls_cert", "tls_client_ca"):
        try:
            if path := getattr(settings, name):
                trial.load_verify_locations(path)
        except ssl.SSLError:
            raise CannotServe(f"{name}: {path} holds no certificate. Give a file in PEM format.") from None
    try:
        trial.load_cert_chain(settings.tls_cert, settings.tls_key, password=lambda: b"")
    except ssl.SSLError:
        problem = f"{settings.tls_key} is not the key of {settings.tls_cert}. Give it in PEM format, with no password."
        raise CannotServe(f"tls_key: {problem}") from None
    return grpc.ssl_server_credentials([(key, cert)], client_ca, require_client_auth=client_ca is not None)


def context(settings: Settings) -> ssl.SSLContext | None:
    """The dashboard's TLS context, from files that `credentials` has accepted."""
    if not settings.tls_cert:
        return None
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(settings.tls_cert, settings.tls_key)
    if settings.tls_client_ca:
        tls.load_verify_locations(settings.tls_client_ca)
        tls.verify_mode = ssl.CERT_REQUIRED
    return tls


def _read(setting: str, path: str) -> bytes:
    try:
        status = Path(path).stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_FILE:
            raise CannotServe(
                f"{setting}: {path} is not a file of {units.size(_LARGEST_FILE)} at most. Give a PEM file."
            )
        return Path(path).read_bytes()
    except OSError as error:
        raise CannotServe(f"{setting}: cannot read {path}: {error.strerror}.") from None
