import gzip
import hashlib
import json
import ssl
import stat
import threading

import pytest
import trustme

from tests.origin import Reply
from tests.support import KB, MB


def write_list(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def counts(report):
    return report["downloaded"], report["already_cached"], report["failed"]


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("processes", [1, 3])
def test_every_kind_of_source_once(command, origin, open_cache, tmp_path, processes):
    objects = origin.add_many(300, KB)
    urls = list(objects)
    listing = tmp_path / "list"
    listing.write_bytes(gzip.compress("\r\n".join(urls[90:200]).encode("utf-16")))
    args = urls[0], f"{origin.base}/o/{{1..99}}", "--from", listing, "-", "--processes", processes
    report = command.json("prefetch", *args, given="\n".join(urls[200:]))
    assert report["ok"] and counts(report) == (300, 10, 0)
    assert report["downloaded_bytes"] == 300 * KB
    assert len(origin.log) == 300
    assert open_cache(offline=True).get_many(urls) == list(objects.values())


def test_beside_a_live_job_only_the_missing_are_fetched(command, origin, cache):
    urls = list(origin.add_many(20, KB))
    cache.get_many(urls[:15])
    out, err = command("prefetch", *urls)
    assert "5 downloaded" in out and "15 already cached" in out and err == ""
    assert sorted(seen.status for seen in origin.log) == [200] * 20 + [304] * 15
    assert cache.stats().shared.entries == 15


def test_a_job_waits_for_what_prefetch_is_fetching(command, origin, cache):
    release = threading.Event()
    url = origin.add("/a", b"once", Reply(wait=release))
    process = command.start("prefetch", url)
    origin.wait_for(lambda: origin.log)
    cache.hint([url])
    release.set()
    assert cache.get(url) == b"once" and len(origin.log) == 1
    command.finish(process)


def test_a_slow_pipe_is_fetched_as_it_comes(command, origin):
    first, second = origin.add_many(2, KB)
    process = command.start("prefetch", "-", "--json")
    print(first, file=process.stdin, flush=True)
    origin.wait_for(lambda: origin.log)
    assert counts(json.loads(command.finish(process, given=second)[0])) == (2, 0, 0)


@pytest.mark.parametrize("processes", [1, 2])
def test_failures_feed_back_from_the_same_file(command, origin, tmp_path, processes):
    good = origin.add("/good", b"good")
    absent = f"{origin.base}/absent,=1?token=hunter2"
    wrong = origin.add("/wrong", b"old")
    digest = hashlib.sha256(b"new").hexdigest()
    rows = ["image,sum", f"{good},", f'"{absent}",', f"{wrong},{digest}"]
    table, failures = write_list(tmp_path / "t.csv", rows), tmp_path / "failed.csv"
    flags = "--column", "image", "--sha256-column", "sum", "--processes", processes
    flags += "--failures", failures, "--json"
    out, err = command("prefetch", "--from", table, *flags, status=1)
    assert counts(json.loads(out)) == (1, 0, 2) and "hunter2" not in out + err
    found = {each["url"]: each for each in records(failures)}
    assert found[absent]["status"] == 404 and "SHA-256" in found[wrong]["error"]
    assert stat.S_IMODE(failures.stat().st_mode) == 0o600 and ",=" not in failures.read_text()

    origin.add("/absent,=1", b"here now")
    assert counts(command.json("prefetch", "--from", failures, *flags, status=1)) == (1, 0, 1)
    assert [(each["url"], each["sha256"]) for each in records(failures)] == [(wrong, digest)]
    origin.add("/wrong", b"new")
    assert counts(command.json("prefetch", "--from", failures, *flags)) == (1, 0, 0)
    assert failures.read_text() == "" and not list(tmp_path.glob("*.partial"))


def test_failures_never_overwrite_the_list(command, origin, tmp_path):
    listing = write_list(tmp_path / "urls.txt", [f"{origin.base}/a"])
    _, err = command("prefetch", "--from", listing, "--failures", listing, status=2)
    assert "would overwrite" in err and listing.read_text() == f"{origin.base}/a\n"


@pytest.mark.parametrize(("processes", "policy"), [(1, "epoch"), (2, "lru")])
def test_a_set_that_does_not_fit(command, origin, open_cache, tmp_path, processes, policy):
    urls, failures = list(origin.add_many(120, 100 * KB)), tmp_path / "failed"
    flags = "--disk", "4MB", "--policy", policy, "--processes", processes, "--failures", failures
    out, _ = command("prefetch", *urls, *flags, status=1)
    assert "does not fit" in out and "4.0 MB" in out and "--disk" in out
    cache = open_cache()
    lost = {url for url in urls if not cache.contains(url)}
    assert 0 < len(lost) < 120 and {each["url"] for each in records(failures)} == lost


def test_an_object_larger_than_the_cache(command, origin):
    url = origin.add("/large", bytes(20 * MB))
    out, _ = command("prefetch", url, "--disk", "4MB", "--shared", "4MB", status=1)
    assert "does not fit" in out


def test_a_bad_line_keeps_what_came_before(command, origin, cache, tmp_path):
    url = origin.add("/a", b"a")
    listing = write_list(tmp_path / "l.jsonl", [json.dumps({"url": url}), '{"url": '])
    failures = write_list(tmp_path / "failed", ["from an earlier run"])
    _, err = command("prefetch", "--from", listing, "--failures", failures, status=2)
    assert "l.jsonl, line 2" in err and cache.contains(url)
    assert failures.read_text() == "from an earlier run\n"


def test_a_list_at_a_url_is_read_afresh_and_not_trusted(command, origin, tmp_path):
    first, second = origin.add_many(2, KB)
    listing = origin.add("/list", first.encode())
    assert counts(command.json("prefetch", "--from", listing)) == (1, 0, 0)
    origin.add("/list", f"{second}\npipe:touch {tmp_path}/ran".encode())
    report = command.json("prefetch", "--from", listing, "--allow-pipe", status=2)
    assert counts(report) == (1, 0, 0) and "line 2" in report["error"]
    assert not (tmp_path / "ran").exists()


def test_pipes_and_local_files_are_opt_in(command, tmp_path):
    _, err = command("prefetch", "pipe:echo hello", status=1)
    assert "--allow-pipe" in err
    local = write_list(tmp_path / "local", ["data"])
    report = command.json("prefetch", "pipe:echo hello", local, "--allow-pipe", "--cache-local")
    assert (report["downloaded"], report["downloaded_bytes"]) == (2, 11)


def test_http_flags(command, origins, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    ours, other = origins(tls=context), origins()
    urls = [*ours.add_many(8, KB), *other.add_many(1, KB)]
    flaky, large = other.add("/flaky", b"x", Reply(status=500)), other.add("/large", bytes(9 * KB))
    secrets = write_list(tmp_path / "headers", ["X-Key: a:b"])
    flags = "--ca-file", tmp_path / "ca.pem", "--per-host", 1, "--retries", 0, "--max-bytes", "2kB"
    flags += "--header", ours.base, "X-Team: red", "--header", ours.base, f"@{secrets}"
    report = command.json("prefetch", *urls, flaky, large, *flags, "--processes", 2, status=1)
    assert {each["url"] for each in report["failures"]} == {flaky, large}
    assert {(seen.headers["x-team"], seen.headers["x-key"]) for seen in ours.log} == {
        ("red", "a:b")
    }
    assert ours.peak == 1 and not any("x-key" in seen.headers for seen in other.log)


def test_label_files(command, origin, open_cache, tmp_path):
    urls = list(origin.add_many(4, KB))
    labels = tmp_path / "train.txt"
    labels.write_bytes(f'{urls[0]}\t中文\n["o/1", "o/2"]\ta b\no/3\tc\n'.encode("gbk"))
    flags = "--labels", labels, "--data-dir", origin.base
    assert "--encoding" in command("prefetch", *flags, status=2)[1]
    assert counts(command.json("prefetch", *flags, "--encoding", "gbk")) == (4, 0, 0)
    assert all(map(open_cache().contains, urls))


def test_a_log_gets_plain_lines_that_follow_a_large_download(command, origin, tmp_path):
    resume = threading.Event()
    large = origin.add("/large", bytes(12 * MB), Reply(pause_at=10 * MB, resume=resume))
    listing = write_list(tmp_path / "list", [*origin.add_many(3, 10), large])
    process = command.start("prefetch", "--from", listing, "--log-interval", 0.02)
    line = next(line for line in process.stderr if "3/4" in line and " MB at" in line)
    assert "ETA" in line and line[:-1].isprintable()
    resume.set()
    command.finish(process)


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        ([], "Name what to fetch"),
        (["urls.txt"], "--from"),
        (["--from", "absent.txt"], "absent.txt: No such file"),
        (["http://127.0.0.1:9/{0..99999999999}"], "more than 1,000,000,000"),
        (["-", "--disk", "lots"], "not a size"),
        (["-", "--placement", "partition"], "goes with --ray"),
        (["-", "--ray", "auto", "--processes", "2"], "Drop --processes"),
        (["-", "--per-host", "0"], "--per-host 0"),
        (["-", "--header", "Authorization:", "hunter2"], "takes an origin"),
    ],
)
def test_bad_arguments_make_no_cache(command, args, advice):
    out, err = command("prefetch", *args, "--json", status=2)
    assert advice in err and advice in json.loads(out)["error"] and "hunter2" not in err
    assert not command.directory.exists()


def test_without_a_disk_tier_nothing_would_be_kept(command, origin):
    _, err = command("prefetch", origin.add("/a", b"a"), "--disk", 0, status=2)
    assert "nothing would outlast" in err and not origin.log


def test_a_folder_that_cannot_be_made_is_refused_at_once(command, origin, tmp_path):
    (tmp_path / "file").touch()
    _, err = command("prefetch", origin.add("/a", b"a"), "--dir", tmp_path / "file/x", status=2)
    assert "Nothing can be kept" in err and not origin.log


def test_it_imports_nothing_that_only_other_commands_need(command, origin, monkeypatch):
    monkeypatch.setenv("PYTHONVERBOSE", "1")
    _, err = command("prefetch", origin.add("/a", b"x"))
    imported = {line.split("'")[1] for line in err.splitlines() if line.startswith("import '")}
    assert "aiocache.cli._prefetch.command" in imported
    unused = {"numpy", "tqdm", "aiocache.datasets", "aiocache.cluster", "aiocache.cli._doctor"}
    assert not imported & unused
