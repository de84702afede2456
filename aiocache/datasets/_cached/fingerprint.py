"""A digest of code and of the values that it can reach, the same in every process.

The user's own functions and classes count by their bytecode, constants and defaults, and by the
globals and closures that they use. A library's count by name, version and file. Any other object
counts by what it would give to `copy`. To miss a difference would give an old value, while to see
one that does not matter only costs a decode, so in doubt things differ.
"""

from __future__ import annotations

import contextlib
import copyreg
import dis
import functools
import hashlib
import importlib.util
import os
import re
import site
import stat
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiocache._core.client import CacheBase
from aiocache._formats import arrays
from aiocache.datasets._remote import RemoteDataset

_PLAIN = frozenset({type(None), type(...), bool, int, float, complex, str, bytes, range, slice})
#: What a class holds that is not of its author's making, or that moves with its place in the file.
_is_unsteady = re.compile(
    "__(module|doc|dict|weakref|firstlineno|slotnames|annotat.*|dataclass_fields|orig_bases"
    "|parameters)__|_abc_impl"
).fullmatch


class Fingerprint:
    """With `stamps_files`, a string that is the path of a file counts by that file's size and time
    too, unless it is only reached through code."""

    def __init__(self, value: object, *, stamps_files: bool = False) -> None:
        #: The caches and the datasets of ours that were met.
        self.readers: list[CacheBase | RemoteDataset] = []
        self._seen: dict[int, tuple[int, object]] = {}
        self._hash = hashlib.sha256(sys.implementation.cache_tag.encode())
        self._add(value, stamps_files)
        self.digest = self._hash.digest()

    def _add(self, root: object, stamps_files: bool) -> None:
        waiting = [(iter([root]), stamps_files)]
        while waiting:
            values, stamps = waiting[-1]
            for value in values:
                if (parts := self._visit(value, stamps)) is not None:
                    waiting.append((parts, stamps and (value is root or not callable(value))))
                    break
            else:
                waiting.pop()
                self._hash.update(b")")

    def _visit(self, value: Any, stamps: bool) -> Iterator[object] | None:
        kind, update = type(value), self._hash.update
        if kind in _PLAIN:
            is_bytes = kind is bytes
            update(b"b%d:%b" % (len(value), value) if is_bytes else f"{value!a},".encode())
            if stamps and kind is str:
                update(_file_stamp(value))
            return None
        update(b"(%b" % kind.__name__.encode())
        if kind is tuple:  # Whether two equal ones are the same object is Python's choice.
            return iter(list(value))
        if kind in (set, frozenset):
            plain = sorted(f"{each!a}" for each in value if type(each) in _PLAIN)
            rest = sorted(Fingerprint(each).digest for each in value if type(each) not in _PLAIN)
            return iter((*plain, *rest))
        if id(value) in self._seen:
            return iter([self._seen[id(value)][0]])
        self._seen[id(value)] = len(self._seen), value
        return iter(value) if kind is list else self._parts(value)

    def _parts(self, value: Any) -> Iterator[object]:
        if type(value) is dict:
            yield from list(value.items())
        elif isinstance(value, types.FunctionType):
            yield from _of_function(value)
        elif isinstance(value, types.CodeType):
            yield value.co_code, value.co_exceptiontable, value.co_consts, value.co_names
            yield value.co_varnames[: value.co_argcount + value.co_kwonlyargcount], value.co_flags
        elif isinstance(value, type):
            yield from _of_class(value)
        elif isinstance(value, types.ModuleType):
            yield value.__name__, _is_own(value) or _release(value.__name__)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, functools.cached_property):
            yield value.func
        elif isinstance(value, staticmethod | classmethod | types.MethodType):
            yield value.__func__, getattr(value, "__self__", None)
        elif isinstance(value, os.PathLike):
            yield os.fspath(value)
        elif isinstance(value, CacheBase | RemoteDataset):
            self.readers.append(value)
            yield from _of_dataset(value) if isinstance(value, RemoteDataset) else ()
        elif raw := _of_array(value):
            yield raw
        else:
            yield from _of_object(value)


def _of_function(function: types.FunctionType) -> Iterator[object]:
    code = function.__code__
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            yield cell.cell_contents
    if _is_a_librarys(code.co_filename):
        yield code.co_qualname, _release(function.__globals__.get("__name__", ""))
        return
    yield code, function.__defaults__, function.__kwdefaults__
    names = dict.fromkeys(name for each in _codes_in(code) for name in each.co_names)
    spaces = [function.__globals__, *map(vars, _imported(code))]
    for space in spaces:
        for name in filter(space.__contains__, names):
            if name not in ("__name__", "__file__"):
                yield name, (used := space[name])
                if isinstance(used, types.ModuleType) and _is_own(used):
                    spaces += [] if any(vars(used) is each for each in spaces) else [vars(used)]


def _imported(code: types.CodeType) -> Iterator[types.ModuleType]:
    """The user's modules that it imports for itself. They are imported now, as it would."""
    for each in _codes_in(code):
        for step in dis.get_instructions(each):
            if step.opname == "IMPORT_NAME":
                with contextlib.suppress(ImportError, ValueError):
                    spec = importlib.util.find_spec(step.argval.partition(".")[0])
                    if spec and spec.has_location and not _is_a_librarys(spec.origin or ""):
                        yield importlib.import_module(step.argval)


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def _of_class(kind: type) -> Iterator[object]:
    yield kind.__qualname__
    if not _is_own(sys.modules.get(kind.__module__)):
        yield _release(kind.__module__)
        return
    yield kind.__bases__
    yield from ((name, part) for name, part in list(vars(kind).items()) if not _is_unsteady(name))


def is_ours(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "aiocache"


def _of_dataset(dataset: RemoteDataset) -> Iterator[object]:
    yield type(dataset), dataset._recipe()
    for name, value in list(vars(dataset).items()) if not is_ours(dataset) else ():
        if not (is_ours(value) or name.startswith(("_RemoteDataset", "_subscriptions"))):
            yield name, value


def _of_array(value: Any) -> object:
    if not arrays.library_of(value) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        return None
    if isinstance(value, np.memmap) and value.filename:
        return str(value.dtype), value.shape, value.offset, _file_stamp(str(value.filename))
    with contextlib.suppress(TypeError):
        raw = hashlib.sha256(arrays.bytes_of(value).data).digest()
        return str(value.dtype), tuple(value.shape), raw
    return None


def _of_object(value: Any) -> Iterator[object]:
    yield type(value), getattr(value, "__dict__", {}).get("__wrapped__")
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        state = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # A lock or an open file, or something that holds one.
        yield getattr(value, "__dict__", None) if _is_own_kind(value) else None
        return
    for part in [state] if isinstance(state, str) else state[1:]:
        yield list(part) if isinstance(part, Iterator) else part


def _is_own_kind(value: object) -> bool:
    return _is_own(sys.modules.get(type(value).__module__))


def _is_own(module: types.ModuleType | None) -> bool:
    if module is None or module.__name__ in ("__main__", "__mp_main__"):
        return True
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    return file is not None and not _is_a_librarys(file)


@functools.lru_cache(4096)
def _is_a_librarys(file: str) -> bool:
    folders = *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")
    ours = os.path.dirname(sys.modules["aiocache"].__file__ or "")
    return file.startswith(("<frozen", *(os.path.join(each, "") for each in (*folders, ours))))


def _release(module: str) -> tuple[str, str, bytes]:
    """The file tells of a package that was installed anew under the same version."""
    package = sys.modules.get(module.partition(".")[0])
    file = getattr(sys.modules.get(module), "__file__", None)
    return module, str(getattr(package, "__version__", "")), _file_stamp(file or "")


def _file_stamp(path: str) -> bytes:
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return b"%d %d" % (status.st_size, status.st_mtime_ns)
    return b""
