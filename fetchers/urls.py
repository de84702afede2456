"""URLs as text: their kind, their identity, their form on the wire, and their form in messages."""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
import re
from collections.abc import Iterable
from typing import TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from aiocache.fetchers import signatures

T = TypeVar("T")
Url = str | os.PathLike[str]

HTTP = ("http://", "https://")
PIPE = "pipe:"
ZIP = "zip://"
LONGEST = 65536
PLAIN = ("http", "https", "file", "pipe")
AZURE = ("az", "abfs", "abfss")
BUCKETS = ("s3", "gs", "hf", *AZURE)
WHERE_PATTERNS_GO = (
    "Prefixes and globs are for a dataset's spec, `aiocache prefetch` and"
    " aiocache.datasets.list_urls"
)

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_AUTHORITY = re.compile(r"[^:/?#]+://[^/?#]*")
#: A URL whose path and query go on the wire as they are.
_LEGAL = re.compile(r"[^:/?#]++://[^/?#]*+(/[A-Za-z0-9._~:/?\[\]@!$&'()*+,;=-]*+)")
_ILLEGAL = re.compile(r"[^A-Za-z0-9._~:/?\[\]@!$&'()*+,;=%-]+|%(?![0-9A-Fa-f]{2})")

_SECRET_NAME = re.compile(
    r"sig|token|key|secret|pass|pwd|auth|cred|policy|sess|code|jwt|mac|hash", re.I
)
#: A token in a path, named as one or a JWT. Others cannot be told from an object's name.
_SECRET_IN_PATH = re.compile(
    r"((?:token|signature|hmac|secret|password)=)[^/~;&]{16,}|(?<![\w-])eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+",
    re.IGNORECASE,
)
_URL_IN_TEXT = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,20}://(?:[^\s'\"<>]|'(?=[\w/?&.]))+")
#: A shell or a verbose tool repeats the command's arguments, and a library a server's reply.
_SECRET = re.compile(
    r"((?:bearer|basic) +|(?:token|secret|password|key)\w*(?:=|['\"]?: *['\"]?)|(?:-u|--user) +)"
    r"[^\s'\"]{6,}",
    re.IGNORECASE,
)
_FILE_NAME = re.compile(r"[\w./+-]*/[\w.+-]+\.\w{1,7}")
_MEMBERS = re.compile(r"(?:zip://.*?::)+", re.I | re.S)
_PORT = re.compile(r"[^:]*(:\d*)?|\[.*\](:\d*)?")


def scheme(url: str) -> str:
    """ "http", "https", "pipe", "file" (paths too), or any other scheme."""
    if url.startswith(PIPE):
        return "pipe"
    match = _SCHEME.match(url)
    return match[1].lower() if match else "file"


def is_http(url: str) -> bool:
    return url.startswith(HTTP) or scheme(url) in ("http", "https")


def is_remote(url: str) -> bool:
    """Whether it is neither a file nor a command, nor in an archive that is one."""
    return url.startswith(HTTP) or scheme(outermost(url)) not in ("file", "pipe")


def is_local(url: str) -> bool:
    """Whether it is a file, or in an archive that is one."""
    return scheme(outermost(url)) == "file"


def is_member(url: str) -> bool:
    return "::" in url and url[: len(ZIP)].lower() == ZIP


def split_member(url: str) -> tuple[str, str]:
    """The member's name and its archive's URL."""
    name, _, archive = url[len(ZIP) :].partition("::")
    return name, archive


def member_name(name: str) -> str:
    """A member's name as a URL has it. No colon is left that could pass for the start of `::`, or
    whoever chose the name would choose the archive too."""
    if ":" in name:
        name = re.sub(r":(?=:|\Z)", "%3A", name)
    name = name.replace("\\", "/")
    return re.sub(r"^(?:\.?/)+", "", name) if name.startswith(("/", "./")) else name


def member_url(name: str, archive: str) -> str:
    return f"{ZIP}{member_name(name)}::{archive}"


def outermost(url: str) -> str:
    """The URL that its bytes come from: for a member, that of the archive around all others."""
    return url[members.end() :] if (members := _MEMBERS.match(url)) else url


def named_part(url: str) -> str:
    """The part of a URL that ends with the object's own name."""
    if is_member(url):
        return ZIP + split_member(url)[0]
    return url if is_literal(url) else re.split(r"[?#]", url)[0]


def may_expire(url: str) -> bool:
    """Whether it may be signed, in a known way or not, by someone who cannot be asked again."""
    return "?" in url and is_http(url)


def is_literal(url: str) -> bool:
    """Whether it is of a bucket, a zip or a registered source, where % ? # are plain letters."""
    return scheme(url) not in PLAIN


def join(base: str, name: str) -> str:
    """`urljoin`, which also knows literal URLs. For those, `name` stays within the bucket or
    the archive."""
    if is_member(base):
        inner, archive = split_member(base)
        return member_url(join(f"{ZIP}/{inner}", name)[len(ZIP) :], archive)
    if not is_literal(base):
        return urljoin(base, name)
    start, path = split(base)
    path = name if name.startswith("/") else f"{path.rpartition('/')[0]}/{name}"
    if {".", ".."} & set(name.split("/")):  # No server will resolve these.
        is_folder = name.rpartition("/")[2] in ("", ".", "..")
        path = posixpath.normpath(path).rstrip("/") + "/" * is_folder
    return start + path


def local_path(url: str) -> str:
    if not _SCHEME.match(url):
        return url
    host, slash, path = url[len("file://") :].partition("/")
    if host not in ("", "localhost"):
        raise ValueError("it names another host, where a local file is file:///absolute/path")
    return unquote(slash + path, errors="surrogateescape")


def identity(url: str) -> str:
    """What names the object: the whole URL, less its fragment and the parts of a signature."""
    kind = scheme(url)
    if kind == "file":
        with contextlib.suppress(ValueError):  # Opening it will say what is wrong.
            return os.path.abspath(local_path(url))
        return url
    if kind == "pipe":
        return url
    if kind == "zip" and (archive := outermost(url)) != url:
        return url[: len(url) - len(archive)] + identity(archive)
    if kind not in PLAIN:
        return kind + url[len(kind) :]
    url = url.partition("#")[0]
    path, _, query = url.partition("?")
    if "ig" not in query.lower():
        return url
    kept = signatures.strip(query)
    return f"{path}?{kept}" if kept else path


def split(url: str) -> tuple[str, str]:
    """Scheme and authority, then the rest."""
    match = _AUTHORITY.match(url)
    return (match[0], url[match.end() :]) if match else ("", url)


def origin(url: str) -> str:
    """Scheme, host and port, in one spelling. Raises ValueError if there is no valid host."""
    match = _AUTHORITY.match(url)
    return _origin(match[0] if match else "")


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
    if "@" not in url or "@" not in (start := split(url)[0]):
        return None
    return unquote(start.partition("://")[2].rpartition("@")[0], errors="surrogateescape")


def wire_target(url: str) -> str:
    """Path and query as sent: illegal characters quoted, all else byte for byte."""
    if legal := _LEGAL.fullmatch(url):
        return legal[1]
    rest = split(url)[1].partition("#")[0]
    rest = _ILLEGAL.sub(lambda match: quote(match[0], safe="", errors="surrogateescape"), rest)
    return rest if rest.startswith("/") else f"/{rest}"


def redact(url: str) -> str:
    """For messages: no password, no parameter that looks like a secret, no command line."""
    url = url[:LONGEST]  # A longer one is being refused, which must not take time or memory.
    whole, url = url, outermost(url)
    text = _redact_command(url[len(PIPE) :]) if url.startswith(PIPE) else _redact_url(url)
    text = whole[: len(whole) - len(url)] + text
    shown = re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)
    return shown if len(shown) <= 2000 else f"{shown[:2000]}..."


def _redact_command(command: str) -> str:
    """The program, and the URLs and files that tell one such command from the next."""
    program, *words = command.split() or [""]
    named = [_redact_url(found) for found in _URL_IN_TEXT.findall(command)]
    named += [word for word in words if _FILE_NAME.fullmatch(word)]
    shown = [program] if re.fullmatch(r"[\w./+-]+", program) else []
    return PIPE + " ".join([*shown, "...", *named])


def _redact_url(url: str) -> str:
    start, rest = split(url)
    if not start and not re.search(r"\?[\w.-]+=", url):
        return url  # A path. With a query, it is a URL that lacks its scheme.
    kind, slashes, authority = start.partition("://")
    if "@" in rest and not _PORT.fullmatch(authority.rpartition("@")[2]):
        authority, rest = "@", rest.rpartition("@")[2]  # A password with a bare slash in it.
    if "@" in authority:
        authority = f"***@{authority.rpartition('@')[2]}"
    if is_literal(url) and "?" not in rest and "=" not in rest.partition("#")[2]:
        return kind + slashes + authority + rest
    path, mark, query = rest.partition("#")[0].partition("?")
    path = _SECRET_IN_PATH.sub(r"\1***", path)
    return kind + slashes + authority + path + mark + "&".join(map(_redact_pair, query.split("&")))


def _redact_pair(pair: str) -> str:
    name, equals, value = pair.partition("=")
    if not equals:
        return pair if len(pair) <= 15 else "***"
    return f"{name}=***" if _SECRET_NAME.search(name) or len(value) > 15 else pair


def scrub(text: str) -> str:
    """`text` with every URL in it redacted."""
    return _URL_IN_TEXT.sub(lambda match: redact(match[0]), text)


def hide_secrets(text: str) -> str:
    """Another program's words, on one line and without what looks like a secret."""
    return " ".join(_SECRET.sub(r"\1***", scrub(text)).split())


def as_text(url: Url) -> str:
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(text, str):
        raise TypeError(f"A URL must be a str or a path, not {type(url).__name__}.")
    return str(text)


def each_url(given: Iterable[T]) -> Iterable[T]:
    if isinstance(given, str | bytes) or hasattr(given, "__fspath__"):
        raise TypeError("This takes an iterable of URLs. For one URL, pass [url].")
    return given
