"""A digest of code and of the values that it can reach, the same in every process.

The user's own functions and classes count by their bytecode, constants and defaults, and by the
globals and closures that they use. A library's count by name, version and file. Any other object
counts by what it would give to `copy`. To miss a difference would give an old value, while to see
one that does not matter only costs a decode, so in doubt things differ.
"""

from __future__ import annotations

import collections
import contextlib
import copyreg
import ctypes
import dis
import functools
import hashlib
import importlib.util
import io
import os
import re
import site
import stat
import struct
import sys
import sysconfig
import types
from collections.abc import Iterator
from multiprocessing import managers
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
#: How the attributes begin that tell how a dataset is being read.
_READING = "_RemoteDataset", "_subscriptions"
#: Modules whose objects hold nothing that a sample is made of.
_STATELESS = frozenset(
    {"_thread", "threading", "_queue", "queue", "concurrent", "asyncio", "multiprocessing"}
    | {"_multiprocessing", "_contextvars", "_abc", "logging", "tqdm"}
)
#: Modules whose objects hold values in another process, or in shared memory.
_SHARED = "multiprocessing.managers", "multiprocessing.shared"


class Fingerprint:
    """With `stamps_files`, a string that is the path of a file or a folder counts by the sizes and
    times of those files too, unless it is only reached through code."""

    def __init__(
        self, value: object, *, stamps_files: bool = False, within: Fingerprint | None = None
    ) -> None:
        #: The caches and the datasets of ours that were met.
        self.readers: list[CacheBase | RemoteDataset] = within.readers if within else []
        #: The kinds of the objects that would not show their state.
        self.opaque: list[type] = within.opaque if within else []
        self._seen: collections.ChainMap[int, tuple[int, object]] = (
            within._seen.new_child() if within else collections.ChainMap()
        )
        self._count: int = within._count if within else 0
        self._stamp = functools.lru_cache(256)(_path_stamp)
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
                update(self._stamp(value))
            return None
        update(b"(%b" % kind.__name__.encode())
        if kind is tuple:  # Whether two equal ones are the same object is Python's choice.
            return iter(list(value))
        if kind in (set, frozenset):
            plain = sorted((each for each in value if type(each) in _PLAIN), key=ascii)
            rest = (each for each in value if type(each) not in _PLAIN)
            digests = (Fingerprint(each, stamps_files=stamps, within=self).digest for each in rest)
            return iter((*plain, *sorted(digests)))
        if id(value) in self._seen:
            return iter([self._seen[id(value)][0]])
        self._count += 1
        self._seen[id(value)] = self._count, value
        if stamps and isinstance(value, np.ndarray) and value.dtype.kind in "US":
            return map(os.fsdecode, value.ravel().tolist())
        return iter(value) if kind is list else self._parts(value)

    def _parts(self, value: Any) -> Iterator[object]:
        if type(value) in (dict, types.MappingProxyType):
            yield from list(value.items())
        elif isinstance(value, types.FunctionType):
            yield from _of_function(value)
        elif isinstance(value, types.CodeType):
            yield value.co_code, value.co_exceptiontable, value.co_consts, value.co_names
            yield value.co_varnames[: value.co_argcount + value.co_kwonlyargcount], value.co_flags
        elif isinstance(value, type):
            yield from _of_class(value)
        elif isinstance(value, types.ModuleType):
            yield from _of_module(value)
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
        elif isinstance(value, io.IOBase) and hasattr(value, "name"):
            yield value.name, _file_stamp(str(value.name))
        elif type(value).__module__.startswith(_SHARED):
            yield from _of_shared(value)
        elif type(value).__module__.partition(".")[0] not in _STATELESS:
            yield from self._of_object(value)

    def _of_object(self, value: Any) -> Iterator[object]:
        kind = type(value)
        yield kind, getattr(value, "__dict__", {}).get("__wrapped__")
        try:
            reduce = copyreg.dispatch_table.get(kind)
            state = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:
            if _is_own(sys.modules.get(kind.__module__)) and hasattr(value, "__dict__"):
                yield vars(value)
            elif isinstance(value, struct.Struct):
                yield value.format
            elif callable(value) and hasattr(value, "__name__"):  # A compiled function.
                yield value.__name__
            elif kind.__name__ != "PyCapsule":
                self.opaque.append(kind)
            return
        for part in [state] if isinstance(state, str) else state[1:]:
            yield list(part) if isinstance(part, Iterator) else part


def _of_shared(value: Any) -> Iterator[object]:
    if isinstance(value, managers.BaseProxy):
        with contextlib.suppress(managers.RemoteError):  # A lock or a queue cannot be copied.
            yield value._getvalue()
    elif hasattr(value, "get_obj"):
        yield value.get_obj()
    elif hasattr(value, "__getitem__"):
        yield value[:] if isinstance(value, ctypes.Array) else list(value)
    else:
        yield bytes(getattr(value, "buf", b""))


def _of_function(function: types.FunctionType) -> Iterator[object]:
    code = function.__code__
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            yield cell.cell_contents
    if _is_a_librarys(code.co_filename):
        yield code.co_qualname, _release(function.__globals__.get("__name__", ""))
        return
    yield code, function.__defaults__, function.__kwdefaults__, vars(function)
    for each in _codes_in(code):
        yield from _used_by(each, function.__globals__)


def _used_by(code: types.CodeType, space: dict[str, Any]) -> Iterator[object]:
    """The globals and imports that it names. Of `module.name` only that counts, but a module that
    is used in any other way counts whole."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            yield from _imported(step.argval, steps[at - 1].argval, steps[at - 2].argval, space)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in space:
            if step.argval in ("__name__", "__file__"):
                continue
            used = space[step.argval]
            for later in map(steps.__getitem__, range(at + 1, len(steps))):
                is_module = isinstance(used, types.ModuleType) and _is_own(used)
                if not (is_module and later.opname in ("LOAD_ATTR", "LOAD_METHOD")):
                    break
                used = getattr(used, later.argval, None)
            yield used


def _imported(
    name: str, parts: tuple[str, ...] | None, level: int, space: dict[str, Any]
) -> Iterator[object]:
    """What a function imports for itself of the user's code. It is imported now, as it would be."""
    with contextlib.suppress(ImportError, ValueError):
        if not level:
            spec = importlib.util.find_spec(name.partition(".")[0])
            folders = spec.submodule_search_locations or [] if spec else []
            files = [spec.origin] if spec and spec.has_location and spec.origin else folders
            if all(map(_is_a_librarys, files)):
                return
        module = importlib.__import__(name, space, None, parts or (), level)
        yield [getattr(module, part, None) for part in parts] if parts else module


def _of_module(module: types.ModuleType) -> Iterator[object]:
    if not _is_own(module):
        yield _release(module.__name__)
        return
    yield from (each for each in list(vars(module).items()) if not each[0].startswith("__"))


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


def attributes_of(dataset: object) -> dict[str, object]:
    held = getattr(dataset, "__dict__", {}).items()
    return {name: each for name, each in held if not name.startswith(_READING)}


def _of_dataset(dataset: RemoteDataset) -> Iterator[object]:
    yield type(dataset), dataset._recipe()
    for name, value in attributes_of(dataset).items() if not is_ours(dataset) else ():
        if isinstance(value, RemoteDataset):
            yield name, value, value._contents()
        elif not is_ours(value):
            yield name, value


def _of_array(value: Any) -> object:
    if not arrays.library_of(value) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        return None
    if isinstance(value, np.memmap) and value.filename and value.mode != "c":
        whole: Any = value
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        start, file = value.offset + value.ctypes.data - whole.ctypes.data, str(value.filename)
        return str(value.dtype), value.shape, value.strides, start, file, _file_stamp(file)
    with contextlib.suppress(TypeError):
        raw = hashlib.sha256(arrays.bytes_of(value).data).digest()
        return str(value.dtype), tuple(value.shape), raw
    return None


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


def _path_stamp(path: str) -> bytes:
    """A folder counts by all the files below it, as a dataset may make up their names."""
    if not (path.strip("/") and os.path.isdir(path)):
        return _file_stamp(path)
    found = hashlib.sha256()
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(each for each in folders if not each.startswith((".", "__pycache__")))
        for file in (os.path.join(folder, name) for name in sorted(names)):
            found.update(b"%b %b," % (os.fsencode(file), _file_stamp(file)))
    return found.digest()


def _file_stamp(path: str) -> bytes:
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return b"%d %d" % (status.st_size, status.st_mtime_ns)
    return b""
