"""AWS Signature Version 4, for a GET to S3 whose URL is already in canonical form.

botocore's signer takes over ten times the CPU, which would be a large share of a small download.
"""

from __future__ import annotations

import hmac
import time
from hashlib import sha256

_NO_BODY = sha256().hexdigest()


class AwsKeys:
    def __init__(self, access: str, secret: str, token: str | None) -> None:
        self._access = access
        self._secret = secret
        self._token = token
        self._by_scope: dict[str, hmac.HMAC] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AwsKeys) and self._parts() == other._parts()

    def _parts(self) -> tuple[str | None, ...]:
        return self._access, self._secret, self._token

    def sign(self, url: str, region: str, headers: dict[str, str], now: float) -> None:
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
        headers["X-Amz-Content-Sha256"], headers["X-Amz-Date"] = _NO_BODY, stamp
        if self._token:
            headers["X-Amz-Security-Token"] = self._token
        names, request = _canonical(url, headers)
        scope = f"{stamp[:8]}/{region}/s3/aws4_request"
        digest = sha256(request.encode("utf-8", "surrogateescape")).hexdigest()
        mac = (self._by_scope.get(scope) or self._derive(scope)).copy()
        mac.update(f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{digest}".encode())
        headers["Authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self._access}/{scope}, SignedHeaders={names},"
            f" Signature={mac.hexdigest()}"
        )

    def _derive(self, scope: str) -> hmac.HMAC:
        key = f"AWS4{self._secret}".encode()
        for part in scope.split("/"):
            key = hmac.digest(key, part.encode(), "sha256")
        mac = self._by_scope[scope] = hmac.new(key, digestmod="sha256")
        return mac


def _canonical(url: str, headers: dict[str, str]) -> tuple[str, str]:
    """The names of the signed headers, and the text to sign. Proxies may alter other headers."""
    _, _, host, target = url.split("/", 3)
    path, _, query = target.partition("?")
    signed = {"host": headers.get("Host", host)}
    for name, value in headers.items():
        if name.startswith("X-Amz-"):
            signed[name.lower()] = " ".join(value.split())
    order = sorted(signed)
    names, lines = ";".join(order), "".join([f"{name}:{signed[name]}\n" for name in order])
    return names, f"GET\n/{path}\n{query}\n{lines}\n{names}\n{_NO_BODY}"
