"""What the paths in one label file stand for, and which of them it may use."""

from __future__ import annotations

import os
import re

from aiocache._core.keys import Url, as_text
from aiocache.fetchers import urls

_LOCAL = ("file", "pipe")
#: In a file's name these are plain characters. In a URL they would mean something.
_QUOTED = str.maketrans({"%": "%25", "?": "%3F", "#": "%23"})

# The starts of lines that a remote file may not be allowed. They only narrow the search.
_NOT_HTTP = re.compile(rb"\n(?!https?://)")
_NOT_RELATIVE = re.compile(rb"\n(?:[/\[]|(?i:file:|pipe:))")


class BadLine(ValueError):
    """What is wrong with a line, from code that does not know which line it is."""


class Paths:
    """A label file that is not on this machine is another party's word, so it reaches URLs only."""

    def __init__(self, label_file: str, data_dir: Url | None) -> None:
        self._trusted = urls.scheme(label_file) == "file"
        folder = "" if data_dir is None else as_text(data_dir)
        kind = urls.scheme(folder)
        if kind == "pipe":
            raise ValueError("data_dir cannot be a command. Use a folder or a URL.")
        self._is_url, self._query = kind != "file", ""
        if urls.is_literal(folder):
            self._folder = folder.removesuffix("/") + "/"
        elif data_dir is None and urls.is_literal(label_file):
            self._folder, self._is_url = urls.join(label_file, ""), True
        elif self._is_url:
            folder, mark, query = folder.partition("#")[0].partition("?")
            self._folder, self._query = folder.removesuffix("/") + "/", mark + query
        elif data_dir is None and urls.scheme(label_file) not in _LOCAL:
            start, rest = urls.split(label_file)
            self._folder = start + re.split("[?#]", rest)[0].rpartition("/")[0] + "/"
            self._is_url = True
        else:
            self._folder = os.path.join(urls.local_path(folder), "")
        self._is_literal = urls.is_literal(self._folder)

    def doubtful(self) -> re.Pattern[bytes] | None:
        """Matches the line end before every line that `resolve` might refuse."""
        if self._trusted:
            return None
        return _NOT_RELATIVE if self._is_url else _NOT_HTTP

    def resolve(self, path: str) -> str:
        if path.startswith(urls.HTTP):
            return path
        if not path.startswith(("/", urls.PIPE)) and not urls.split(path)[0]:
            path = self._under_folder(path.replace("\\", "/"))
        if not self._trusted and urls.scheme(path) in _LOCAL:
            raise BadLine(
                "A remote label file cannot name a local file or a command, and this line names"
                f" {urls.redact(path)[:200]}. Make data_dir a URL or, if you trust the label file,"
                " download it and use your copy."
            )
        return path

    def _under_folder(self, path: str) -> str:
        if not self._is_url:
            return self._folder + path
        if self._is_literal:
            return urls.join(self._folder, path) if "./" in path else self._folder + path
        if "%" in path or "?" in path or "#" in path:
            path = path.translate(_QUOTED)
        return self._folder + path.removeprefix("./") + self._query
