"""`doctor`: what about this machine will slow a cache down or stop it.
It changes nothing, except with --clean."""

from __future__ import annotations

import os
import re
import resource
from pathlib import Path
from typing import Literal, NamedTuple

import click

from aiocache._sizes import GIB, format_size
from aiocache.cli import _options, _output
from aiocache.errors import FormatError
from aiocache.stores import budgets
from aiocache.stores.folder import Folder, resolve
from aiocache.stores.ipc import membership
from aiocache.stores.log.media import SHM_FOLDER

#: Enough for the default number of connections, the open segments and a DataLoader's own.
_DESCRIPTORS = 4096
_NETWORK = re.compile(
    r"nfs\d?|cifs|smb\w*|lustre|gpfs|ceph|beegfs|glusterfs|wekafs|panfs|afs|9p|virtiofs|fuse\..+"
)
_ELSEWHERE = "Point --dir or $AIOCACHE_DIR at"


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "problem"]
    found: str
    remedy: str | None = None


@click.command()
@_options.common
@click.option("--clean", is_flag=True, help="Free the shared memory that killed jobs left.")
def doctor(directory: str | None, as_json: bool, clean: bool) -> int:
    """Check this machine, and say how to mend what is wrong.

    Exits with 1 for a problem. A warning only costs speed or room.
    """
    folder = Folder(resolve(directory))
    nearest = next(p for p in (Path(folder.path), *Path(folder.path).parents) if os.path.exists(p))
    findings = [
        shared_memory(SHM_FOLDER),
        descriptors(),
        cache_folder(folder, nearest),
        file_system(nearest, _mounts()),
        leftovers(clean),
        name_clash(),
    ]
    ok = all(finding.status != "problem" for finding in findings)
    lines = []
    for check, status, found, remedy in findings:
        lines.append(f"{status:<9}{check:<15}{found}")
        lines += [f"{'':<24}{remedy}"] if remedy else []
    checks = [finding._asdict() for finding in findings]
    fields = {"ok": ok, "directory": folder.directory, "checks": checks}
    _output.result(as_json, fields, "\n".join(lines))
    return 0 if ok else _output.INCOMPLETE


def shared_memory(path: str) -> Finding:
    remedy = (
        "Enlarge it. Docker: --shm-size=8g. Kubernetes: an emptyDir with medium Memory. A host:"
        f" mount -o remount,size=8G {path}"
    )
    if not os.access(path, os.W_OK | os.X_OK):
        found = f"{path} is missing or read-only, so processes will repeat each other's downloads."
        return Finding("shared_memory", "problem", found, f"Mount a writable tmpfs on {path}.")
    status, free = os.statvfs(path), budgets.free_space(path)
    found = (
        f"{path} has {format_size(free)} free of {format_size(status.f_blocks * status.f_frsize)}."
    )
    if free < GIB:
        found += " A DataLoader needs it too, and the shared tier will be small."
        return Finding("shared_memory", "warning", found, remedy)
    return Finding("shared_memory", "ok", found)


def descriptors() -> Finding:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    found = f"A process may open {soft:,} files and connections."
    if soft >= _DESCRIPTORS:
        return Finding("descriptors", "ok", found)
    remedy = (
        f"Run `ulimit -n {min(hard, 65536)}` before the job."
        if hard >= _DESCRIPTORS
        else "Raise the hard limit. Docker: --ulimit nofile=65536. systemd: LimitNOFILE=65536."
    )
    return Finding("descriptors", "warning", f"{found} Fewer requests will be in flight.", remedy)


def cache_folder(folder: Folder, nearest: Path) -> Finding:
    """`nearest` is the folder, or the closest of its parents that exists."""
    try:
        folder.read()
    except FormatError as error:
        return Finding("folder", "problem", str(error), "Upgrade aiocache-loader.")
    except OSError as error:
        remedy = f"{_ELSEWHERE} a folder of your own."
        return Finding("folder", "problem", _output.explain(error), remedy)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        found = f"{nearest} cannot be written to, so downloads will not be kept."
        return Finding("folder", "problem", found, f"{_ELSEWHERE} a folder of your own.")
    free = budgets.free_space(str(nearest))
    state = "holds a cache" if folder.exists() else "holds no cache yet"
    found = f"{folder.directory} {state}, and has {format_size(free)} free."
    if free < GIB:
        return Finding("folder", "warning", found, f"{_ELSEWHERE} a larger disk, or free space.")
    return Finding("folder", "ok", found)


def _mounts() -> str:
    try:
        return os.fsdecode(Path("/proc/self/mounts").read_bytes())
    except OSError:
        return ""


def file_system(path: Path, mounts: str) -> Finding:
    kind, depth = "an unknown file system", 0
    for line in filter(None, mounts.split("\n")):  # Names may hold Unicode's other line breaks.
        _, escaped, its_kind, *_ = line.split(" ")
        point = Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped))
        if path.is_relative_to(point) and len(point.parts) >= depth:
            kind, depth = its_kind, len(point.parts)
    found, remedy = f"The cache is on {kind}", f"{_ELSEWHERE} a local disk."
    if _NETWORK.fullmatch(kind) and kind != "fuse.fuse-overlayfs":
        found += ", a network or FUSE mount: hits are slow, and machines may repeat downloads."
        return Finding("file_system", "warning", found, remedy)
    if kind in ("tmpfs", "ramfs"):
        found += ": the disk tier takes memory, and is lost at a restart."
        return Finding("file_system", "warning", found, remedy)
    return Finding("file_system", "ok", f"{found}.")


def leftovers(clean: bool) -> Finding:
    left = membership.leftovers(remove=clean)
    if not left:
        return Finding("leftovers", "ok", "No killed job has left shared memory behind.")
    what = f"{format_size(sum(left.values()))} that killed jobs left in {SHM_FOLDER}"
    if clean:
        return Finding("leftovers", "ok", f"Freed {what}.")
    remedy = "The next job frees it. To do so now: aiocache doctor --clean"
    return Finding("leftovers", "warning", f"There is {what}.", remedy)


def name_clash() -> Finding:
    import importlib.metadata

    try:
        version = importlib.metadata.version("aiocache")
    except importlib.metadata.PackageNotFoundError:
        return Finding("name_clash", "ok", "PyPI's unrelated `aiocache` is not installed.")
    return Finding(
        "name_clash",
        "problem",
        f"PyPI's unrelated `aiocache` {version} is installed, and the two overwrite each other.",
        "Run `pip uninstall aiocache`, then reinstall aiocache-loader. If you need both, give each"
        " its own environment.",
    )
