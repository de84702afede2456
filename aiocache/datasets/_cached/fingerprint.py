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
import itertools
import os
import re
import site
import stat
import struct
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from multiprocessing import managers
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from aiocache._core.client import CacheBase
from aiocache._formats import arrays
from aiocache._process import fork
from aiocache.datasets._cached.watch import Lookup, Places, is_large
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
    """With `has_paths`, its strings may be paths, and are kept for `files`."""

    def __init__(
        self, value: object, *, has_paths: bool = True, within: Fingerprint | None = None
    ) -> None:
        #: The caches and the datasets of ours that were met.
        self.readers: list[CacheBase | RemoteDataset] = within.readers if within else []
        #: The kinds of the objects that would not show their state.
        self.opaque: list[type] = within.opaque if within else []
        #: The places that its values were taken from. `_places` is the one now being added to.
        self.near: Places = within._places if within else Places()
        self.far: Places = within.far if within else Places()
        self._places: Places = self.near
        self._paths: list[Iterable[str | bytes]] = within._paths if within else []
        self._texts: list[str] = []
        self._paths.append(self._texts)
        self._seen: collections.ChainMap[int, tuple[int, object]] = (
            within._seen.new_child() if within else collections.ChainMap()
        )
        self._count: int = within._count if within else 0
        self._hash = hashlib.sha256(sys.implementation.cache_tag.encode())
        self._add(value, has_paths)
        self.digest = self._hash.digest()

    def files(self) -> bytes:
        """A digest of the sizes and times of the files and folders whose paths are among its
        strings, unless those are only reached through code."""
        found = hashlib.sha256()
        for path in sorted({*map(os.fsdecode, itertools.chain.from_iterable(self._paths))}):
            found.update(b"%b," % _path_stamp(path))
        return found.digest()

    def _add(self, root: object, has_paths: bool) -> None:
        waiting = [(iter([root]), has_paths, self.near)]
        while waiting:
            values, paths, self._places = waiting[-1]
            for value in values:
                if type(value) is Lookup:
                    self._places.lookups.append(value)
                    value = value()
                if (parts := self._visit(value, paths)) is not None:
                    paths = paths and (value is root or not callable(value))
                    waiting.append((parts, paths, self._places))
                    break
            else:
                waiting.pop()
                self._hash.update(b")")

    def _visit(self, value: Any, has_paths: bool) -> Iterator[object] | None:
        kind, update = type(value), self._hash.update
        if kind in _PLAIN:
            is_bytes = kind is bytes
            update(b"b%d:%b" % (len(value), value) if is_bytes else f"{value!a},".encode())
            if has_paths and kind is str:
                self._texts.append(value)
            return None
        update(b"(%b" % kind.__name__.encode())
        if self._places is not self.far and (self._places.is_full or is_large(value)):
            self._places = self.far
        if kind is tuple:  # Whether two equal ones are the same object is Python's choice.
            return iter(list(value))
        if kind in (set, frozenset):
            self._places.note(value)
            plain = sorted((each for each in value if type(each) in _PLAIN), key=ascii)
            rest = (each for each in value if type(each) not in _PLAIN)
            digests = (Fingerprint(each, has_paths=has_paths, within=self).digest for each in rest)
            return iter((*plain, *sorted(digests)))
        if id(value) in self._seen:
            return iter([self._seen[id(value)][0]])
        self._count += 1
        self._seen[id(value)] = self._count, value
        self._places.note(value)
        if has_paths and isinstance(value, np.ndarray) and value.dtype.kind in "US":
            self._paths.append(value.ravel())
        return self._of_list(value, has_paths) if kind is list else self._parts(value)

    def _of_list(self, value: list[Any], has_paths: bool) -> Iterator[object]:
        """A long list of labels, or of tuples of them, is taken in one step."""
        is_rows = is_large(value) and set(map(type, value)) == {tuple}
        flat = [*itertools.chain.from_iterable(value)] if is_rows else value
        if not (is_large(value) and set(map(type, flat)) <= _PLAIN - {bytes}):
            return iter(value)
        if has_paths:
            self._paths.append(each for each in flat if type(each) is str)
        return iter([ascii(value).encode()])

    def _parts(self, value: Any) -> Iterator[object]:
        if type(value) in (dict, types.MappingProxyType):
            yield from list(value.items())
        elif isinstance(value, types.FunctionType):
            yield from _of_function(value)
        elif isinstance(value, types.CodeType):
            yield value.co_code, value.co_exceptiontable, value.co_consts, value.co_names
            yield value.co_varnames[: value.co_argcount + value.co_kwonlyargcount], value.co_flags
        elif isinstance(value, type):
            yield from self._of_class(value)
        elif isinstance(value, types.ModuleType):
            yield from self._of_module(value)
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
        elif _is_plain_array(value):
            yield from self._of_array(value)
        elif isinstance(value, io.IOBase) and hasattr(value, "name"):
            yield value.name, _file_stamp(str(value.name))
        elif type(value).__module__.startswith(_SHARED):
            self.far.lookups.append(Lookup(_shared_digest, value))
            yield from _of_shared(value)
        elif type(value).__module__.partition(".")[0] not in _STATELESS:
            yield from self._of_object(value)

    def _of_object(self, value: Any) -> Iterator[object]:
        kind = type(value)
        self._places.note_attributes(value)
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
        self.far.note_hidden_state(value)
        for part in [state] if isinstance(state, str) else state[1:]:
            yield list(part) if isinstance(part, Iterator) else part

    def _of_array(self, value: Any) -> Iterator[object]:
        yield str(value.dtype), tuple(value.shape)
        if isinstance(value, np.memmap) and value.filename and value.mode != "c":
            whole: Any = value
            while isinstance(whole.base, np.ndarray):
                whole = whole.base
            start, file = value.offset + value.ctypes.data - whole.ctypes.data, str(value.filename)
            yield value.strides, start, file, _file_stamp(file)
        elif getattr(value, "is_cpu", True):
            yield Lookup(_array_digest, value)
        else:  # A forked worker cannot read a GPU's memory.
            yield (digest := _array_digest(value))
            own = fork.generation()
            again = Lookup(lambda: _array_digest(value) if fork.generation() == own else digest)
            self.far.lookups.append(again)

    def _of_class(self, kind: type) -> Iterator[object]:
        yield kind.__qualname__
        if not _is_own(sys.modules.get(kind.__module__)):
            yield _release(kind.__module__)
            return
        self._places.note(held := vars(kind))
        yield kind.__bases__
        yield from ((name, part) for name, part in list(held.items()) if not _is_unsteady(name))

    def _of_module(self, module: types.ModuleType) -> Iterator[object]:
        if not _is_own(module):
            yield _release(module.__name__)
            return
        self._places.note(held := vars(module))
        yield from (each for each in list(held.items()) if not each[0].startswith("__"))


def _shared_digest(value: Any) -> bytes:
    return Fingerprint(list(_of_shared(value))).digest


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
    yield from (Lookup(_in_cell, cell) for cell in function.__closure__ or ())
    if _is_a_librarys(code.co_filename):
        yield code.co_qualname, _release(function.__globals__.get("__name__", ""))
        return
    yield code, function.__defaults__, function.__kwdefaults__, vars(function)
    for each in _codes_in(code):
        yield from _used_by(each, function.__globals__)


def _in_cell(cell: types.CellType) -> object:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return None


def _used_by(code: types.CodeType, space: dict[str, Any]) -> Iterator[object]:
    """The globals and imports that it names. Of `module.name` only that counts, but a module that
    is used in any other way counts whole."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            yield from _imported(step.argval, steps[at - 1].argval, steps[at - 2].argval, space)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            if step.argval in ("__name__", "__file__"):
                continue
            used = Lookup(space.get, step.argval)
            for later in map(steps.__getitem__, range(at + 1, len(steps))):
                is_module = isinstance(found := used(), types.ModuleType) and _is_own(found)
                if not (is_module and later.opname in ("LOAD_ATTR", "LOAD_METHOD")):
                    break
                used = Lookup(getattr, found, later.argval, None)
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
        yield from [Lookup(getattr, module, part, None) for part in parts] if parts else [module]


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def is_ours(value: object) -> bool:
    return _is_our_class(type(value))


def _is_our_class(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "aiocache"


@functools.lru_cache(64)
def _inner_names(kinds: tuple[type, ...]) -> set[str]:
    """The private attributes that our classes among these set. Reading changes some of them, and
    `_recipe` and `_origin_of` give what a sample is made of."""
    parts = (part for kind in kinds if _is_our_class(kind) for part in vars(kind).values())
    methods = (part for part in parts if isinstance(part, types.FunctionType))
    steps = itertools.chain.from_iterable(map(dis.get_instructions, methods))
    return {step.argval for step in steps if step.opname == "STORE_ATTR" and step.argval[0] == "_"}


def _attribute_names(dataset: RemoteDataset) -> str:
    inner = _inner_names(type(dataset).__mro__)
    return " ".join(
        name
        for name, value in list(vars(dataset).items())
        if not (name in inner or name.startswith(_READING))
        and (isinstance(value, RemoteDataset) or not is_ours(value))
    )


def _of_dataset(dataset: RemoteDataset) -> Iterator[object]:
    yield type(dataset), Lookup(dataset._recipe)
    if not is_ours(dataset):
        yield Lookup(_attribute_names, dataset)
        for name in _attribute_names(dataset).split():
            yield Lookup(getattr, dataset, name, None)
            if isinstance(value := getattr(dataset, name), RemoteDataset):
                yield value._contents()


def _is_plain_array(value: Any) -> bool:
    """Whether its bytes are its values."""
    if isinstance(value, np.ndarray):
        return not (value.dtype.hasobject or np.ma.isMaskedArray(value))
    if not arrays.library_of(value):
        return False
    return str(value.layout) == "torch.strided" and not (value.is_quantized or value.is_nested)


def _array_digest(value: Any) -> bytes:
    return xxh3_128_digest(arrays.bytes_of(value).data)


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
