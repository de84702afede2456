"""The signatures of presigned URLs. What is dropped here is part of the stored format of keys."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import unquote

#: Signatures are 20 bytes or more. CloudFront writes base64 with - _ ~, and Cloud CDN with - _.
_BASE64 = r"[A-Za-z0-9+/ _~-]{27,}={0,2}"
_HEX = r"[0-9a-fA-F]{%d,}"
_TIME = r"\d{9,19}"
_ANY = r".+"
_SIGNERS = "awsaccesskeyid", "googleaccessid", "ossaccesskeyid", "key-pair-id", "keyname"
_TOKENS = " ".join(f"{p}security-token" for p in ("", "x-amz-", "x-oss-", "x-cos-"))


class _Scheme(NamedTuple):
    #: The parameters that it always has, each with the shape of its value.
    marks: dict[str, re.Pattern[str]]
    #: All that change with each signing.
    parts: frozenset[str]


def _scheme(marks: dict[str, str], others: str) -> _Scheme:
    shapes = {name: re.compile(shape, re.ASCII) for name, shape in marks.items()}
    return _Scheme(shapes, frozenset([*marks, *others.split()]))


def _prefixed(prefix: str, shape: str, others: str) -> _Scheme:
    named = " ".join(prefix + name for name in others.split())
    return _scheme({f"{prefix}signature": shape}, f"{named} {_TOKENS}")


_SCHEMES = [
    _prefixed("x-amz-", _HEX % 64, "algorithm credential date expires signedheaders"),
    _prefixed("x-goog-", _HEX % 64, "algorithm credential date expires signedheaders"),
    _prefixed("x-oss-", _BASE64, "signature-version credential date expires additional-headers"),
    _prefixed("q-", _HEX % 40, "sign-algorithm ak sign-time key-time header-list url-param-list"),
    *(
        _scheme({"signature": _BASE64, signer: _ANY, "expires": _TIME}, f"policy {_TOKENS}")
        for signer in _SIGNERS
    ),
    _scheme({"signature": _BASE64, "key-pair-id": _ANY, "policy": _BASE64}, f"expires {_TOKENS}"),
    _scheme(
        {"sig": r"[A-Za-z0-9+/ ]{43}=?", "sv": r"\d{4}-\d\d-\d\d"},
        "ss srt sp se st spr sip sr si sdd ses skoid sktid skt ske sks skv saoid suoid scid",
    ),
]


def strip(query: str) -> str:
    """Without its signature, if it has one. A name alone proves nothing: `st` and `se` may as well
    be the start and end of a clip."""
    pairs = [pair.partition("=") for pair in query.split("&")]
    values = {name.lower(): value for name, _, value in pairs}
    dropped: set[str] = set()
    for marks, parts in _SCHEMES:
        if marks.keys() <= values.keys():
            if all(shape.fullmatch(unquote(values[name])) for name, shape in marks.items()):
                dropped |= parts
    return "&".join("".join(pair) for pair in pairs if pair[0].lower() not in dropped)
