import json
import os
import resource
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from aiocache import SyncCache
from aiocache.cli import _doctor, _maintenance
from aiocache.cli._progress import Counts, Meter
from tests.support import KB, own_folder


def checks(report):
    return {each["check"]: each for each in report["checks"]}


@pytest.mark.parametrize(
    ("name", "status"), [("stats", 0), ("verify", 2), ("clear", 0), ("doctor", 0)]
)
def test_no_cache_is_made(command, name, status):
    out, err = command(name, status=status)
    assert "no cache" in out + err and not command.directory.exists()


def test_stats_of_an_idle_cache_change_nothing(command, origin, directory):
    command("prefetch", *origin.add_many(5, KB), "--disk", "2GB")
    settings = (own_folder(directory) / "cache.json").read_bytes()
    report = command.json("stats")
    assert (report["handles"], report["disk"]["entries"]) == (0, 5)
    assert report["disk"]["budget"] == 2 * 10**9
    assert (own_folder(directory) / "cache.json").read_bytes() == settings


def test_watch_follows_a_job_and_leaves_it_the_budgets(command, origin, open_cache, directory):
    SyncCache(directory, disk="1GB").close()
    process = command.start("stats", "--watch", "--json", "--interval", 0.05)
    ticks = map(json.loads, process.stdout)
    assert next(ticks)["disk"]["budget"] == 10**9
    open_cache(disk="2GB").get_many(origin.add_many(5, KB))
    tick = next(tick for tick in ticks if tick["downloads"] == 5)
    assert (tick["handles"], tick["disk"]["budget"]) == (1, 2 * 10**9)
    assert tick["bytes_per_second"] > 0
    assert "5 downloads" in command("stats")[0]
    process.terminate()
    assert command.finish(process, status=143)[1] == ""


@pytest.mark.parametrize("name", ["verify", "clear"])
def test_a_job_that_starts_during_maintenance_sets_the_budgets(
    name, open_cache, directory, monkeypatch
):
    SyncCache(directory, shared="8MB", disk="1GB").close()
    work, jobs = getattr(SyncCache, name), []

    def start_a_job_first(cache):
        jobs.append(open_cache(shared="9MB", disk="2GB"))
        return work(cache)

    monkeypatch.setattr(SyncCache, name, start_a_job_first)
    getattr(_maintenance, name).main(["--dir", str(directory)], standalone_mode=False)
    stats = jobs[0].stats()
    assert (stats.shared.budget, stats.disk.budget) == (9e6, 2e9)


def test_verify_drops_damage_and_prefetch_mends_it(command, origin, directory):
    objects = origin.add_many(3, 10 * KB)
    command("prefetch", *objects)
    data = next(iter(objects.values()))
    [segment] = [
        p for p in own_folder(directory).rglob("*") if p.is_file() and data in p.read_bytes()
    ]
    with segment.open("r+b") as file:
        file.seek(segment.read_bytes().index(data) + 100)
        file.write(b"damage")
    report = command.json("verify", status=1)
    assert (report["checked"], report["damaged"]) == (3, 1)
    assert command.json("prefetch", *objects)["downloaded"] == 1
    assert "All are sound" in command("verify")[0]


def test_clear_leaves_strangers_and_budgets(command, origin, directory):
    command("prefetch", *origin.add_many(3, 100 * KB), "--disk", "2GB")
    (directory / "notes.txt").write_text("mine")
    report = command.json("clear")
    assert report["entries"] == 3 and report["freed_bytes"] >= 300 * KB
    disk = command.json("stats")["disk"]
    assert (disk["entries"], disk["budget"]) == (0, 2 * 10**9)
    assert (directory / "notes.txt").read_text() == "mine"


def test_doctor_finds_faults_and_gives_remedies(command, directory, tmp_path):
    metadata = tmp_path / "site" / "aiocache-0.12.3.dist-info" / "METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Name: aiocache\nVersion: 0.12.3\n")
    own_folder(directory).mkdir(parents=True)
    (own_folder(directory) / "cache.json").write_text('{"format": 99}')
    report = command.json(
        "doctor",
        status=1,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
    )
    found = checks(report)
    assert "pip uninstall aiocache" in found["name_clash"]["remedy"]
    assert "256" in found["descriptors"]["found"] and "nofile" in found["descriptors"]["remedy"]
    assert found["folder"]["status"] == "problem" and "format 99" in found["folder"]["found"]


def test_doctor_sees_leftovers_and_frees_them_when_asked(monkeypatch, tmp_path):
    """In a folder of its own: any cache that opens on this machine would sweep the real one."""
    name = f"aiocache-{os.urandom(8).hex()}-index"
    (tmp_path / name).write_bytes(bytes(8192))
    monkeypatch.setattr(_doctor.membership, "SHM_FOLDER", str(tmp_path))
    finding = _doctor.leftovers(clean=False)
    assert finding.status == "warning" and "--clean" in finding.remedy
    assert "Freed 8.2 kB" in _doctor.leftovers(clean=True).found


def test_doctor_on_a_small_or_missing_shm(monkeypatch, tmp_path):
    assert _doctor.shared_memory(str(tmp_path / "absent")).status == "problem"
    monkeypatch.setattr(_doctor.budgets, "free_space", lambda path: 64 << 20)
    finding = _doctor.shared_memory("/dev/shm")
    assert finding.status == "warning" and "--shm-size" in finding.remedy


@pytest.mark.parametrize(
    ("path", "status", "kind"),
    [
        ("/mnt/team data/cache", "warning", "nfs4"),
        ("/mnt/team data/ssd/cache", "ok", "xfs"),
        ("/mnt/team database", "ok", "ext4"),
        ("/run/cache", "warning", "tmpfs"),
    ],
)
def test_doctor_finds_the_file_system(path, status, kind):
    mounts = (
        "/dev/sda1 / ext4 rw 0 0\n/dev/sdb /mnt/team\\040data/ssd xfs rw 0 0\n"
        "host:/x /mnt/team\\040data nfs4 rw 0 0\ntmpfs /run tmpfs rw 0 0\n"
    )
    finding = _doctor.file_system(Path(path), mounts)
    assert finding.status == status and kind in finding.found


def test_the_eta_forgets_the_quick_start_of_a_rerun():
    meter = Meter(0)
    for second in range(1, 31):
        counts = Counts(10 * second, 10**7 * second, already_cached=9000)
        line = meter.describe(second, counts, 9900)
    assert line == "9,300/9,900, 10/s, 300.0 MB at 10.0 MB/s, ETA 0:01:00"


def scrape(command):
    """Each sample's value by its name and tier, and each family's type."""
    families = list(text_string_to_metric_families(command("stats", "--prometheus")[0]))
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels["directory"] for sample in samples} == {str(command.directory)}
    assert all(family.documentation for family in families)
    values = {(s.name.removeprefix("aiocache_"), s.labels.get("tier")): s.value for s in samples}
    assert len(values) == len(samples)
    return values, {family.name: family.type for family in families}


def test_prometheus_has_every_figure(command, origin, cache):
    objects = origin.add_many(5, KB)
    cache.prefetch(objects)
    cache.get_many(objects)
    values, types = scrape(command)
    report = command.json("stats")
    assert (values["downloads_total", None], values["handles", None]) == (5, 1)
    assert (types["aiocache_downloads"], types["aiocache_tier_used_bytes"]) == ("counter", "gauge")
    assert sum(values["tier_hits_total", tier] for tier in ("memory", "shared", "disk")) == 5
    figures = {(name, None): value for name, value in report.items() if isinstance(value, int)}
    figures |= {(f"tier_{k}", t): v for t in ("shared", "disk") for k, v in report[t].items()}
    for (name, tier), value in figures.items():
        spellings = [(name + unit, tier) for unit in ("", "_total", "_bytes")]
        assert [values[each] for each in spellings if each in values] == [value]


def test_prometheus_without_a_cache_and_with_an_odd_name(command, tmp_path):
    command.directory = tmp_path / 'a"} 1\nb\\n é'
    assert scrape(command)[0] == {("exists", None): 0}
    assert not command.directory.exists()
    assert "takes no --json" in command("stats", "--prometheus", "--watch", status=2)[1]
