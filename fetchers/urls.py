"""URLs as text: their kind, their identity, their form on the wire, and their form in messages."""

from __future__ import annotations

import functools
import os
import re
from urllib.parse import quote, unquote, urlsplit

HTTP = ("http://", "https://")
PIPE = "pipe:"
LONGEST = 65536

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_AUTHORITY = re.compile(r"[^:/?#]+://[^/?#]*")
_ILLEGAL = re.compile(r"[^A-Za-z0-9._~:/?\[\]@!$&'()*+,;=%-]+|%(?![0-9A-Fa-f]{2})")

#: Parameters that show a URL is presigned, and all those that then change with each signing.
_SIGNING = [
    ({f"{p}signature"}, {p + name for name in names.split()})
    for p, names in (
        ("x-amz-", "algorithm credential date expires signedheaders signature security-token"),
        ("x-goog-", "algorithm credential date expires signedheaders signature"),
        ("x-oss-", "signature-version credential date expires additional-headers signature"),
    )
]
_SIGNING += [
    ({"signature", signer}, {"signature", signer, "expires", "policy", "x-amz-security-token"})
    for signer in ("awsaccesskeyid", "googleaccessid", "ossaccesskeyid", "key-pair-id", "keyname")
]
_AZURE = "sig sv ss srt sp se st spr sip sr si sdd ses skoid sktid skt ske sks skv saoid suoid scid"
_SIGNING.append(({"sig", "sv"}, set(_AZURE.split())))

_SECRET_NAME = re.compile(
    r"sig|token|key|secret|pass|pwd|auth|cred|policy|sess|code|jwt|mac|hash", re.I
)
_URL_IN_TEXT = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,20}://[^\s'\"<>]+")


def scheme(url: str) -> str:
    """ "http", "https", "pipe", "file" (paths too), or a scheme that we do not know."""
    if url.startswith(PIPE):
        return "pipe"
    match = _SCHEME.match(url)
    return match[1].lower() if match else "file"


def local_path(url: str) -> str:
    if not _SCHEME.match(url):
        return url
    host, slash, path = url[len("file://") :].partition("/")
    if host not in ("", "localhost"):
        raise ValueError(f"{url} names another host. A local file is file:///absolute/path.")
    return unquote(slash + path, errors="surrogateescape")


def identity(url: str) -> str:
    """What names the object: the whole URL, less its fragment and the parts of a signature."""
    kind = scheme(url)
    if kind == "file":
        return os.path.abspath(local_path(url))
    if kind == "pipe":
        return url
    url = url.partition("#")[0]
    path, _, query = url.partition("?")
    if "ig" not in query.lower():
        return url
    pairs = [(pair.partition("=")[0].lower(), pair) for pair in query.split("&")]
    names = {name for name, _ in pairs}
    dropped = {name for marks, parts in _SIGNING if marks <= names for name in parts}
    kept = "&".join(pair for name, pair in pairs if name not in dropped)
    return f"{path}?{kept}" if kept else path


def split(url: str) -> tuple[str, str]:
    """Scheme and authority, then the rest."""
    match = _AUTHORITY.match(url)
    return (match[0], url[match.end() :]) if match else ("", url)


def origin(url: str) -> str:
    """Scheme, host and port, in one spelling. Raises ValueError if there is no valid host."""
    return _origin(split(url)[0])


@functools.lru_cache(maxsize=1024)
def _origin(start: str) -> str:
    parts = urlsplit(start)
    host, port = parts.hostname, parts.port
    if not host or re.search(r"[\x00-\x20\x7f\\]", start):
        raise ValueError("it has no valid host")
    host = f"[{host}]" if ":" in host else host.encode("idna").decode()
    usual = port in (None, 443 if parts.scheme == "https" else 80)
    return f"{parts.scheme}://{host}" if usual else f"{parts.scheme}://{host}:{port}"


def credentials(url: str) -> str | None:
    start = split(url)[0]
    return unquote(start.partition("://")[2].rpartition("@")[0]) if "@" in start else None


def wire_target(url: str) -> str:
    """Path and query as sent: illegal characters quoted, all else byte for byte."""
    rest = split(url)[1].partition("#")[0]
    rest = _ILLEGAL.sub(lambda match: quote(match[0], safe="", errors="surrogateescape"), rest)
    return rest if rest.startswith("/") else f"/{rest}"


def redact(url: str) -> str:
    """For messages: no password, no parameter that looks like a secret, no command line."""
    if url.startswith(PIPE):
        words = (word for word in url[len(PIPE) :].split() if re.fullmatch(r"[\w./+-]+", word))
        first = url[len(PIPE) :].split(None, 1)[:1]
        program = next(words, "") if first and "=" not in first[0] else "..."
        named = " ".join(redact(found) for found in _URL_IN_TEXT.findall(url[len(PIPE) :]))
        return f"{PIPE}{program} ... {named}".rstrip()
    start, rest = split(url)
    if start:
        if "@" in start:
            start = f"{start.partition('://')[0]}://***@{start.rpartition('@')[2]}"
        path, mark, query = rest.partition("#")[0].partition("?")
        rest = path + mark + "&".join(map(_redact_pair, query.split("&")))
    shown = re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], start + rest)
    return shown if len(shown) <= 2000 else f"{shown[:2000]}..."


def _redact_pair(pair: str) -> str:
    name, equals, value = pair.partition("=")
    if not equals:
        return pair if len(pair) <= 15 else "***"
    return f"{name}=***" if _SECRET_NAME.search(name) or len(value) > 15 else pair


def scrub(text: str) -> str:
    """`text` with every URL in it redacted."""
    return _URL_IN_TEXT.sub(lambda match: redact(match[0]), text)
