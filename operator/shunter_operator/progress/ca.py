"""The progress endpoint's TLS certificates."""

import base64
import ipaddress
import logging
import ssl
import tempfile
import time
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from shunter.protocol.progress import CA_CONFIG_MAP, CA_KEY
from shunter_operator.api_server import API_FAILURES, ApiServer
from shunter_operator.kinds import Kind

log = logging.getLogger(__name__)
CONFIG_MAP, _SECRET = Kind("v1", "ConfigMap"), Kind("v1", "Secret")
SECRET_NAME, _PRIVATE_KEY = "shunter-progress-ca", "ca.key"
_LIFETIME, _RECHECK_SECONDS = timedelta(days=20 * 365), 10
_ISSUER = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Shunter progress CA")])
_PEM = serialization.Encoding.PEM


class CertificateAuthority:
    """The CA that all replicas share in a Secret, and this replica's certificate from it."""

    def __init__(self, api: ApiServer, namespace: str, host: str) -> None:
        self._api, self._namespace, self._host = api, namespace, host
        self._certificate = ""
        self._checked: dict[str, float] = {}
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

    async def load(self) -> None:
        """Loads the CA, or creates it. If two replicas race, the later write gets a conflict."""
        path = _SECRET.path(self._namespace, SECRET_NAME)
        secret = await self._api.find(path)
        if not secret or not {CA_KEY, _PRIVATE_KEY} <= secret.get("data", {}).keys():
            key = ec.generate_private_key(ec.SECP256R1())
            made = {CA_KEY: _signed(key, key, None), _PRIVATE_KEY: _private(key)}
            body = (secret or {"metadata": {"name": SECRET_NAME}}) | {"stringData": made}
            secret = await self._api.save(path, body)
        certificate, private = (base64.b64decode(secret["data"][k]) for k in (CA_KEY, _PRIVATE_KEY))
        if certificate.decode() == self._certificate:
            return
        signer = serialization.load_pem_private_key(private, None)
        if not isinstance(signer, ec.EllipticCurvePrivateKey):
            raise ValueError(
                f"Secret {SECRET_NAME} holds a key that Shunter did not make; empty it"
            )
        key = ec.generate_private_key(ec.SECP256R1())
        with tempfile.NamedTemporaryFile("w") as file:  # ssl reads a key from nothing but a file
            file.write(_signed(key, signer, self._host) + _private(key))
            file.flush()
            self.context.load_cert_chain(file.name)
        self._certificate, self._checked = certificate.decode(), {}

    async def publish(self, namespace: str) -> None:
        """Copies the CA's certificate to a namespace. A failure does not block the trainer."""
        now = time.monotonic()
        self._checked = {name: end for name, end in self._checked.items() if now < end}
        if not self._certificate or namespace in self._checked:
            return
        self._checked[namespace] = now + _RECHECK_SECONDS
        path, data = CONFIG_MAP.path(namespace, CA_CONFIG_MAP), {CA_KEY: self._certificate}
        try:
            found = await self._api.find(path) or {"metadata": {"name": CA_CONFIG_MAP}}
            if found.get("data") != data:
                await self._api.save(path, found | {"data": data})
        except API_FAILURES as error:
            log.warning("%s: pods cannot report without %s: %r", namespace, CA_CONFIG_MAP, error)


def _signed(
    key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey, host: str | None
) -> str:
    """Returns a certificate for `host`, or the CA's own. Python 3.13 requires these extensions."""
    now, is_ca = datetime.now(UTC), host is None
    server = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "shunter-operator")])
    builder = x509.CertificateBuilder(
        issuer_name=_ISSUER,
        subject_name=_ISSUER if is_ca else server,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + _LIFETIME,
    )
    extensions: list[tuple[x509.ExtensionType, bool]] = [
        (x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), True),
        (x509.KeyUsage(True, False, False, False, False, is_ca, is_ca, False, False), True),
        (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
        (x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False),
    ]
    if host:
        extensions.append((x509.SubjectAlternativeName([_general_name(host)]), False))
        extensions.append((x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False))
    for extension, critical in extensions:
        builder = builder.add_extension(extension, critical)
    return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM).decode()


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _private(key: ec.EllipticCurvePrivateKey) -> str:
    form = serialization.PrivateFormat.PKCS8
    return key.private_bytes(_PEM, form, serialization.NoEncryption()).decode()
