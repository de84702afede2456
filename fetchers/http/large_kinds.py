"""Which objects are likely to come in parts, going by the last one of their host and extension.

Their first request asks for their start only. A reply that offers all of a large object has to be
cut when other connections take over, and what it has on its way is then sent twice.
"""

from __future__ import annotations

import posixpath

from aiocache._sizes import MIB
from aiocache.fetchers import urls

#: What that request asks for. No part is shorter.
HEAD = 4 * MIB
_MOST_KINDS = 1024


class LargeKinds(set[tuple[str, str]]):
    def has(self, url: str) -> bool:
        return bool(self) and _kind(url) in self and not urls.may_expire(url)

    def note(self, url: str, is_large: bool) -> None:
        if is_large and len(self) < _MOST_KINDS:
            self.add(_kind(url))
        elif self and not is_large:
            self.discard(_kind(url))


def _kind(url: str) -> tuple[str, str]:
    start, path = urls.split(url)
    return start, posixpath.splitext(path)[1]
