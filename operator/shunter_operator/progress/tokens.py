"""Verifies pods' service account tokens."""

import asyncio
import base64
import json
import time
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa, utils

from shunter.api.base import Manifest
from shunter.protocol.progress import Rejected, audience
from shunter_operator.api_server import ApiServer

_MIN_KEY_AGE, _MAX_KEY_AGE, _CLOCK_SKEW = 10, 600, 60
_CURVES: dict[str, tuple[ec.EllipticCurve, hashes.HashAlgorithm]] = {
    "P-256": (ec.SECP256R1(), hashes.SHA256()),
    "P-384": (ec.SECP384R1(), hashes.SHA384()),
    "P-521": (ec.SECP521R1(), hashes.SHA512()),
}
_MALFORMED = (ValueError, KeyError, TypeError, RecursionError, InvalidSignature)


class TokenPod(NamedTuple):
    """The pod to which a token is bound."""

    name: str
    uid: str


class TokenVerifier:
    """Checks tokens against the cluster's keys, since a TokenReview needs cluster-wide RBAC."""

    def __init__(self, api: ApiServer) -> None:
        self._api = api
        self._keys: dict[str, Manifest] = {}
        self._fetched = float("-inf")
        self._fetching = asyncio.Lock()

    async def pod_of(self, authorization: str, namespace: str, job: str) -> TokenPod:
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not token:
            raise Rejected(403, "there is no token; send the pod's as Authorization: Bearer")
        try:
            header, payload, signature = token.split(".")
            key = await self._key(json.loads(_decoded(header))["kid"])
            _verify(key, f"{header}.{payload}".encode(), _decoded(signature))
            claims = json.loads(_decoded(payload))
            if not claims["nbf"] - _CLOCK_SKEW <= time.time() < claims["exp"]:
                raise Rejected(403, "the token has expired; read its file again")
            audiences = claims["aud"] if isinstance(claims["aud"], list) else [claims["aud"]]
            bound = claims["kubernetes.io"]
            if audience(namespace, job) not in audiences or bound["namespace"] != namespace:
                raise Rejected(403, "the token is for another job; a pod reports only for its own")
            return TokenPod(bound["pod"]["name"], bound["pod"]["uid"])
        except _MALFORMED:
            raise Rejected(403, "the token is not one that this cluster gave to a pod") from None

    async def _key(self, identifier: str) -> Manifest:
        async with self._fetching:
            keep = _MAX_KEY_AGE if identifier in self._keys else _MIN_KEY_AGE
            if time.monotonic() - self._fetched > keep:
                self._fetched = time.monotonic() - (keep - _MIN_KEY_AGE)  # in case this fails
                listed = await self._api.request("GET", "/openid/v1/jwks")
                self._keys = {key["kid"]: key for key in listed["keys"]}
                self._fetched = time.monotonic()
        return self._keys[identifier]


def _verify(key: Manifest, text: bytes, signature: bytes) -> None:
    """Verifies a signature. The key decides the algorithm, never the token."""
    if key["kty"] == "RSA":
        public = rsa.RSAPublicNumbers(_number(key["e"]), _number(key["n"])).public_key()
        public.verify(signature, text, padding.PKCS1v15(), hashes.SHA256())
        return
    (curve, digest), half = _CURVES[key["crv"]], len(signature) // 2
    point = ec.EllipticCurvePublicNumbers(_number(key["x"]), _number(key["y"]), curve)
    pair = int.from_bytes(signature[:half]), int.from_bytes(signature[half:])
    point.public_key().verify(utils.encode_dss_signature(*pair), text, ec.ECDSA(digest))


def _number(text: str) -> int:
    return int.from_bytes(_decoded(text))


def _decoded(text: str) -> bytes:
    return base64.urlsafe_b64decode(f"{text}==")
