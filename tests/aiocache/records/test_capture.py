import json
import random
import resource
import signal
import sqlite3
import struct
import subprocess
import sys
import warnings
from contextlib import closing

import pytest

from aiocache import CacheError, FormatError
from aiocache.records import _capture_db, capture_streams
from tests.support import ROOT, in_forks, python

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIME = 75838889645892
KNOWN = [(0, 21, 20, 0, 0), (0, 22, 20, 0, 0), (0, 22, 20, 0, 0), (0, 32, 20, 0, 1)]
KNOWN = [(*each, TIME) for each in [*KNOWN, (1, 65535, 65535, 0, 0)]]
KNOWN_ROWS = [(0, 0, 20, 21, 0, 0, TIME), (0, 0, 20, 22, 0, 0, TIME), (1, 0, 20, 32, 0, 0, TIME)]
MC2 = "group_name TEXT, rank_size, rank_id, usr_rank_id, aicpu_kfc_stream_id, comm_stream_ids TEXT"


def pack(records, thread=7, unused=b""):
    """From (status, model stream, original stream, model, device, timestamp)."""
    return b"".join(
        struct.pack("<HHIIIQ5H30s", 0x5A5A, 5000, 803, thread, 40, each[5], *each[:5], unused)
        for each in records
    )


def expected_rows(records):
    rows, counts = [], {}
    for status, stream, original, model, device, time in dict.fromkeys(
        sorted(records, key=lambda each: each[5])
    ):
        if not status:
            counts[device, stream] = counts.get((device, stream), -1) + 1
            rows.append((device, model, original, stream, counts[device, stream], 0, time))
    return rows


def many(count, start=0):
    return [(0, 21 + n % 3, 20, 0, n % 2, TIME + n) for n in range(start, start + count)]


class Profile:
    def __init__(self, root, name="device_0"):
        self.result, self.out = root / name, root / "host" / "sqlite"
        (self.result / "data").mkdir(parents=True)

    def put(self, data, number=0, stream="aging"):
        name = f"{stream}.compact.capture_stream_info.slice_{number}"
        (self.result / "data" / name).write_bytes(data)

    def sql(self, file, statement, *values):
        self.out.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.out / file, isolation_level=None)) as db:
            return db.execute(statement, values).fetchall()

    def streams(self, statement="SELECT * FROM CaptureStreamInfo", *values):
        return self.sql("stream_info.db", statement, *values)

    def mc2(self, statement="SELECT * FROM Mc2CommInfo", *values):
        return self.sql("mc2_comm_info.db", statement, *values)

    def add_mc2(self, *streams):
        self.mc2(f"CREATE TABLE IF NOT EXISTS Mc2CommInfo ({MC2})")
        for stream in streams:
            self.mc2("INSERT INTO Mc2CommInfo VALUES ('g''; --', 8, 1, NULL, ?, '5,6')", stream)

    def mc2_streams(self):
        return [row[0] for row in self.mc2("SELECT aicpu_kfc_stream_id FROM Mc2CommInfo")]

    def run(self):
        return capture_streams(self.result)

    def command(self, *args, status=0, **options):
        line = [sys.executable, "-m", "aiocache", "capture-streams", self.result, *args]
        done = subprocess.run(line, capture_output=True, text=True, cwd=ROOT, **options)
        assert done.returncode == status and "Traceback" not in done.stderr, done
        return done.stdout, done.stderr


@pytest.fixture
def profile(tmp_path):
    return Profile(tmp_path / "PROF 100% ?'é")


def test_the_known_answer(profile):
    profile.put(pack(KNOWN), stream="unaging")
    profile.add_mc2(20, 99)
    for _ in range(2):
        out, err = profile.command()
        assert "Stored 3 rows" in out and "3 copies" in out
        assert err == "aiocache: warning: Left out 1 duplicate record.\n"
        assert profile.streams() == KNOWN_ROWS
        assert profile.mc2() == [("g'; --", 8, 1, None, n, "5,6") for n in (20, 99, 21, 22, 32)]
    names = "device_id model_id original_stream_id stream_id batch_id capture_status"
    assert [column[1:3] for column in profile.streams("PRAGMA table_info(CaptureStreamInfo)")] == [
        *((name, "INTEGER") for name in names.split()),
        ("timestamp", "NUMERIC"),
    ]


def test_random_profiles_match_a_plain_model(tmp_path):
    for seed in range(40):
        rng, profile, every = random.Random(seed), Profile(tmp_path / str(seed)), []
        ids, times = [0, 1, 0x5A5A, 65535], [0, 5, 0x5A5A5A5A, TIME, 2**63 - 1]
        for stream in ("aging", "unaging"):
            records = [
                (rng.choice([0, 0, 1]), *rng.choices(ids, k=4), rng.choice(times))
                for _ in range(rng.choice([0, 1, 3, 400]))
            ]
            data = pack(records, rng.choice([7, 0x5A5A]), rng.choice([b"", b"ZZ", b"junk"]))
            edges = [0, *sorted(rng.choices(range(len(data) + 1), k=12)), len(data)]
            for number in range(13):
                profile.put(data[edges[number] : edges[number + 1]], number, stream)
            every += records
        for _ in range(2):
            report = profile.run()
            assert profile.streams() == expected_rows(every)
        started, ended = ({each[3] for each in every if each[0] == n} for n in (0, 1))
        assert (report.damaged, report.duplicates) == (0, len(every) - len(set(every)))
        assert (set(report.never_ended), set(report.never_started)) == (
            started - ended,
            ended - started,
        )


def test_batches_count_on_over_many_rows(profile):
    profile.put(pack(many(100_123)))
    assert profile.run().rows == profile.run().rows == 100_123
    assert profile.streams() == expected_rows(many(100_123))


def test_unmatched_models_are_warned_of(profile):
    profile.put(pack([(0, 1, 1, 4, 0, 1), (1, 1, 1, 5, 0, 2)]))
    with pytest.warns(UserWarning, match="Never ended: 4. Never started: 5."):
        profile.run()
    profile.put(pack([(0, 1, 1, 4, 0, 1), (1, 1, 1, 4, 0, 2)]))
    with warnings.catch_warnings(action="error"):
        profile.run()


def test_without_slices_nothing_is_written(profile):
    for ending in ("0.done", "0.complete", "1.zip", ""):
        profile.put(pack(KNOWN), ending)
    assert "no slices" in profile.command()[0]
    assert capture_streams(profile.result / "data").database is None
    assert [each.name for each in profile.result.parent.iterdir()] == ["device_0"]
    with pytest.raises(FileNotFoundError):
        capture_streams(profile.result / "typo")


@pytest.mark.parametrize("thread", [7, 0x5A5A])
def test_damage_is_reported_and_the_rest_is_stored(profile, tmp_path, thread):
    records = many(300)
    data = pack(records, thread)
    profile.put(data[5:6400], 4)
    profile.put(data[6400:9620] + data[9628:12800], 5)
    profile.put(data[16000:-1], 7)
    out, err = profile.command("--json", status=1)
    assert [each["kind"] for each in json.loads(out)["damage"]] == ["stretch", "gap", "tail"]
    assert "slice_7, offset 0: Slice 6 is missing" in err and "slice_5, offset " in err
    times = {row[6] for row in profile.streams()}
    kept = [each for each in records if each[5] in times]
    assert profile.streams() == expected_rows(kept) and len(kept) >= 242
    assert records[150] not in kept


def test_a_cut_tail_is_a_warning_and_streams_are_not_joined(profile, tmp_path):
    data = pack(many(4))
    profile.put(data[:100])
    profile.put(data[100:], 1, "unaging")
    assert "offset 64: The last record is cut" in profile.command("--out", tmp_path / "a" / "b")[1]
    profile.out = tmp_path / "a" / "b"
    assert [row[6] - TIME for row in profile.streams()] == [0, 2, 3]


@pytest.mark.parametrize("record", [(2, 1, 1, 1, 1, 1), (0, 1, 1, 1, 1, 2**63)])
def test_impossible_values_are_damage(profile, record):
    profile.put(pack([*many(5), record, *many(5, 5)]))
    assert [(each.offset, each.size) for each in profile.run().damage] == [(320, 64)]
    assert profile.streams() == expected_rows(many(10))


def test_more_slices_give_what_one_run_would_and_copies_are_not_copied(profile):
    first, later = [(0, 21, 20, 0, 0, 5)], [(0, 22, 21, 0, 0, 3), (0, 21, 20, 0, 0, 1)]
    profile.put(pack(first))
    profile.add_mc2(20)
    profile.run()
    profile.put(pack(later), 1)
    profile.run()
    assert (profile.streams(), profile.mc2_streams()) == (expected_rows(first + later), [20, 21])
    profile.add_mc2(21)  # Another's row that equals our copy.
    for _ in range(2):
        profile.run()
        assert profile.mc2_streams() == [20, 21, 21, 22]


def test_rows_of_others_outlast_reruns_and_renumbering(profile):
    profile.put(pack(KNOWN))
    profile.add_mc2(1, 2, 20)
    profile.streams("CREATE TABLE Other AS SELECT 1")
    profile.run()
    theirs = [KNOWN_ROWS[0], (9, 9, 9, 9, 9, None, "text")]
    profile.streams("DELETE FROM CaptureStreamInfo WHERE rowid > 1")
    for row in theirs:
        profile.streams("INSERT INTO CaptureStreamInfo VALUES (?, ?, ?, ?, ?, ?, ?)", *row)
    profile.mc2("DELETE FROM Mc2CommInfo WHERE aicpu_kfc_stream_id IN (1, 2, 32)")
    profile.add_mc2(77, 78)
    profile.mc2("VACUUM")
    for _ in range(2):
        profile.run()
        assert profile.streams() == theirs + KNOWN_ROWS
        assert profile.mc2_streams() == [20, 77, 78, 21, 22, 32]
    assert profile.streams("SELECT * FROM Other") == [(1,)]


@pytest.mark.parametrize("between", ["nothing", "VACUUM", "written anew"])
def test_rows_of_others_that_equal_our_copies_stay(profile, between):
    profile.put(pack([(0, 20, 20, 0, 0, TIME), (0, 21, 20, 0, 0, TIME)]))
    profile.add_mc2(1, 20, 21)
    profile.run()
    profile.mc2("DELETE FROM Mc2CommInfo WHERE aicpu_kfc_stream_id = 1")
    if between == "VACUUM":
        profile.mc2("VACUUM")
    elif between == "written anew":
        profile.mc2("DROP TABLE Mc2CommInfo")
        profile.add_mc2(20, 21)
    profile.run()
    assert profile.mc2_streams() == [20, 21, 20, 21]


def test_sibling_result_folders_share_the_databases(profile):
    sibling = Profile(profile.result.parent, "device_1")
    profile.put(pack(KNOWN[:3]))
    sibling.put(pack(KNOWN[3:]))
    profile.add_mc2(20)
    for each in (profile, sibling, profile, sibling):
        each.run()
    assert (profile.streams(), profile.mc2_streams()) == (KNOWN_ROWS, [20, 21, 22, 32])


def test_an_mc2_table_with_more_columns_and_odd_text(profile):
    profile.put(pack(KNOWN[:1]))
    columns = MC2.replace("stream_id,", "stream_id TEXT,")
    profile.mc2(f'CREATE TABLE Mc2CommInfo (id INTEGER PRIMARY KEY, {columns}, "a ""b")')
    profile.mc2("INSERT INTO Mc2CommInfo VALUES (5, CAST(x'ff' AS TEXT), 1, 1, 1, 20, '', 'x')")
    profile.mc2("INSERT INTO Mc2CommInfo VALUES (6, 'g', 1, 1, 1, '20 or so', '', 'y')")
    assert profile.run().mc2_copies == profile.run().mc2_copies == 1
    query = 'SELECT id, hex(group_name), aicpu_kfc_stream_id, "a ""b" FROM Mc2CommInfo'
    assert profile.mc2(query)[::2] == [(5, "FF", "20", "x"), (7, "FF", "21", "x")]


def test_no_mc2_file_or_table_is_made(profile):
    profile.put(pack(KNOWN))
    profile.run()
    assert [each.name for each in profile.out.iterdir()] == ["stream_info.db"]
    profile.mc2("CREATE TABLE Other (a)")
    before = (profile.out / "mc2_comm_info.db").read_bytes()
    assert profile.run().mc2_copies == 0
    assert (profile.out / "mc2_comm_info.db").read_bytes() == before


@pytest.fixture
def before_rerun(profile):
    """A run has been made and more slices have come. Gives a test that the tables are as then."""
    profile.put(pack(KNOWN[:1]))
    profile.add_mc2(20)
    profile.run()
    profile.put(pack(many(60_000, 1)), 1)
    return lambda: (profile.streams(), profile.mc2_streams()) == (KNOWN_ROWS[:1], [20, 21])


KILLED = """
    import os, signal, sqlite3, sys
    from aiocache.records import capture_streams

    def connect(*args, connect=sqlite3.connect, **options):
        def trace(statement):
            if statement.startswith(sys.argv[2]):
                os.kill(os.getpid(), signal.SIGKILL)
        db = connect(*args, **options)
        db.execute("PRAGMA cache_size = 10")  # So that changes reach the file before the commit.
        db.set_trace_callback(trace)
        return db

    sqlite3.connect = connect
    capture_streams(sys.argv[1])
"""


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_a_kill_at_any_step_changes_nothing(profile, before_rerun, journal):
    for ask in (profile.streams, profile.mc2):
        ask(f"PRAGMA journal_mode = {journal}")
    steps = ["INSERT OR FAIL", "INSERT INTO main.Aio", "INSERT INTO mc2.Aio", "COMMIT"]
    for step in steps:
        with python(KILLED, profile.result, step) as process:
            assert process.wait(60) == -signal.SIGKILL
        assert step == "COMMIT" or before_rerun()  # The last journal is left to the rerun.
    profile.run()
    assert profile.streams() == expected_rows(KNOWN[:1] + many(60_000, 1))
    assert profile.mc2_streams() == [20, 21, 22, 23]


def test_a_death_or_a_full_disk_inside_the_commit(profile, before_rerun):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    assert "stream_info.db" in profile.command(status=2, preexec_fn=limit)[1]
    assert before_rerun()
    code = """
        import signal, sys
        from aiocache.records import capture_streams
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        capture_streams(sys.argv[1])
    """
    with python(code, profile.result, preexec_fn=limit) as process:
        assert process.wait(60) == -signal.SIGXFSZ
    assert (profile.out / "stream_info.db").stat().st_size > 400_000
    profile.run()
    assert profile.streams() == expected_rows(KNOWN[:1] + many(60_000, 1))
    assert profile.mc2_streams() == [20, 21, 22, 23]


def test_runs_at_the_same_time(profile):
    profile.put(pack(KNOWN))
    profile.add_mc2(20)
    assert in_forks(4, lambda _: profile.run().rows) == [3] * 4
    assert (profile.streams(), profile.mc2_streams()) == (KNOWN_ROWS, [20, 21, 22, 32])


def test_a_failure_in_the_second_file_undoes_the_first(profile, before_rerun):
    profile.mc2(
        "CREATE TRIGGER t BEFORE INSERT ON Mc2CommInfo BEGIN SELECT raise(FAIL, 'no way'); END"
    )
    assert "mc2_comm_info.db cannot be updated: no way" in profile.command(status=2)[1]
    assert before_rerun()


def test_a_locked_database(profile, before_rerun, monkeypatch):
    monkeypatch.setattr(_capture_db, "_BUSY_TIMEOUT", 0.01)
    with closing(sqlite3.connect(profile.out / "mc2_comm_info.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(CacheError, match=r"locked.*Close the program"):
            profile.run()
    assert before_rerun()


@pytest.mark.parametrize("ledger", ["AiocacheCaptureRows", "AiocacheMc2Copies"])
def test_a_newer_ledger_is_refused(profile, before_rerun, ledger):
    (profile.mc2 if "Mc2" in ledger else profile.streams)(f"UPDATE {ledger} SET version = 2")
    with pytest.raises(FormatError, match=f"{ledger} has version 2"):
        profile.run()
    assert before_rerun()


@pytest.mark.parametrize("name", ["stream_info.db", "mc2_comm_info.db"])
def test_a_file_that_is_no_database_is_left_alone(profile, name):
    profile.put(pack(KNOWN))
    profile.out.mkdir(parents=True)
    (profile.out / name).write_text("notes " * 100)
    with pytest.raises(CacheError, match=f"{name} cannot be updated: file is not a database"):
        profile.run()
    assert (profile.out / name).read_text() == "notes " * 100
