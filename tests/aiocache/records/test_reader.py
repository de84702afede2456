import os
import pickle
import random
import tracemalloc

import numpy as np
import pytest

from aiocache import CorruptDataError, FormatError, NotFoundError, records
from aiocache.records import DamageError, _reader, read_records
from tests.origin import Reply

SIZE, MAGIC = 32, b"ZZ"
DTYPE = np.dtype(
    [("magic", "S2"), ("kind", "<u2"), ("number", "<u4"), ("body", "u1", 20), ("echo", "<u4")]
)


@pytest.fixture(params=[64 * SIZE, 1 << 20], ids=["small blocks", "one block"])
def _blocks(request, monkeypatch):
    monkeypatch.setattr(_reader, "_BLOCK", request.param)


def make(count, seed=0, false=None):
    """Records that all differ. `false` puts the magic in their bodies, at random or in a field."""
    rng = np.random.default_rng(seed)
    made = np.zeros(count, DTYPE)
    made["magic"], made["number"] = MAGIC, np.arange(count) * 256 + 1
    made["echo"] = ~made["number"]
    made["body"] = rng.integers(1, 90, (count, 20))
    place = int(rng.integers(0, 8))
    if false == "scattered":
        rows = np.flatnonzero(rng.random(count) < 0.2)
        places = rng.integers(0, 19, len(rows))
        made["body"][rows, places] = made["body"][rows, places + 1] = MAGIC[0]
    elif false == "field":
        made["body"][:, place : place + 2] = MAGIC[0]
    return made


def is_sound(found):
    return found["echo"] == ~found["number"]


def write(folder, data, cuts=(), first=0):
    edges = [0, *sorted(cuts), len(data)]
    paths = [folder / f"s.slice_{first + n}" for n in range(len(edges) - 1)]
    for path, start, stop in zip(paths, edges, edges[1:], strict=False):
        path.write_bytes(data[start:stop])
    return paths


def read(slices, **options):
    damage = []
    arrays = list(read_records(slices, DTYPE, magic=MAGIC, on_damage=damage.append, **options))
    assert all(0 < len(each) <= options.get("batch_size", 65536) for each in arrays)
    return np.concatenate([make(0), *arrays]), damage


def where(damage):
    return [(each.kind, os.path.basename(each.file), each.offset, each.size) for each in damage]


def assert_only_real(found, made):
    places = found["number"].astype(np.int64) // 256
    assert (places < len(made)).all() and (np.diff(places) > 0).all()
    assert found.tobytes() == made[places].tobytes()


def test_surface():
    assert records.__all__ == ["CaptureReport", "DamageError", "capture_streams", "read_records"]


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize("false", [None, "scattered", "field"])
def test_any_slicing_of_sound_records_gives_them_all(tmp_path, false):
    for seed in range(40):
        rng = random.Random(seed)
        made = make(rng.choice([0, 1, 2, 63, 64, 65, 500]), seed, false)
        cuts = [rng.randint(0, made.nbytes) for _ in range(rng.randrange(14))]
        paths = write(tmp_path, made.tobytes(), cuts, first=rng.choice([0, 7]))
        rng.shuffle(paths)
        found, damage = read(paths, batch_size=rng.choice([1, 50, 1000]))
        assert (found.tobytes(), damage) == (made.tobytes(), [])


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize("false", [None, "scattered", "field"])
def test_a_head_cut_by_ageing_costs_one_record_and_is_no_damage(tmp_path, false):
    made = make(300, 1, false)
    for cut in range(1, SIZE):
        found, damage = read(write(tmp_path, made.tobytes()[cut:], [1000], first=3))
        assert (found.tobytes(), damage) == (made[1:].tobytes(), [])


@pytest.mark.usefixtures("_blocks")
def test_the_true_alignment_outlasts_a_false_one(tmp_path):
    made = make(900)
    made["body"][:500, 4:6] = MAGIC[0]
    for cut in range(1, SIZE):
        found, damage = read(write(tmp_path, made.tobytes()[cut:-3], first=1))
        assert found.tobytes() == made[1:-1].tobytes()
        assert [each.kind for each in damage] == ["tail"]


def test_two_alignments_that_fit_equally_give_no_rows_without_a_check(tmp_path):
    made = make(200, 0, "field")
    paths = write(tmp_path, made.tobytes()[3:-3], first=1)
    found, damage = read(paths)
    assert (len(found), where(damage)) == (0, [("stretch", "s.slice_1", 0, made.nbytes - 6)])
    assert read(paths, check=is_sound)[0].tobytes() == made[1:-1].tobytes()


def test_each_kind_of_damage_is_reported_where_it_is(tmp_path):
    made = make(100)
    data = made.tobytes()
    data = data[5 : 20 * SIZE + 9] + data[20 * SIZE + 12 : -1]
    paths = write(tmp_path, data, [600, 50 * SIZE, 55 * SIZE, 60 * SIZE])
    found, damage = read(paths[:2] + paths[4:])
    assert where(damage) == [
        ("head", "s.slice_0", 0, SIZE - 5),
        ("stretch", "s.slice_1", 20 * SIZE - 5 - 600, SIZE - 3),
        ("tail", "s.slice_1", 50 * SIZE - 8 - 600, 8),
        ("gap", "s.slice_4", 0, 0),
        ("tail", "s.slice_4", 39 * SIZE - 8, SIZE - 1),
    ]
    assert "Slices 2 to 3 are missing" in str(damage[3])
    assert found.tobytes() == made[np.r_[1:20, 21:50, 61:99]].tobytes()


def test_halves_of_two_records_are_not_joined_over_a_gap(tmp_path):
    made = make(30)
    paths = write(tmp_path, made.tobytes(), [10 * SIZE + 9, 20 * SIZE + 9])
    assert read(paths[::2])[0].tobytes() == made[np.r_[0:10, 21:30]].tobytes()


def harm(data, rng):
    """Loses, adds or zeroes bytes. Whole records' worth is beyond what a magic can show."""
    at = rng.randrange(len(data) - 6 * SIZE)
    count = rng.randrange(4) * SIZE + rng.randrange(1, SIZE)
    how = rng.choice(["lose", "lose", "add", "zero"])
    if how == "lose":
        return data[:at] + data[at + count :]
    if how == "add":
        return data[:at] + bytes(rng.choices(range(91, 256), k=count)) + data[at:]
    return data[:at] + bytes(count + SIZE) + data[at + count + SIZE :]


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize("false", [None, "scattered", "field"])
@pytest.mark.parametrize("check", [None, is_sound])
def test_damage_never_turns_into_rows(tmp_path, false, check):
    for seed in range(int(os.environ.get("RECORDS_SEEDS", 150))):
        rng, made = random.Random(seed), make(600, seed, false)
        parts = [part.tobytes() for part in np.split(made, 3)]
        harmed = rng.sample(range(3), rng.randint(1, 3))
        for n in harmed:
            parts[n] = parts[n][: 20 * SIZE] + harm(parts[n][20 * SIZE :], rng)
        head, tail = (rng.choice([0, rng.randrange(SIZE)]) for _ in range(2))
        data = b"".join(parts)[head : -tail or None]
        paths = write(tmp_path, data, [rng.randrange(len(data))], first=int(head > 0))
        found, damage = read(paths, check=check)
        assert_only_real(found, made)
        assert 0 <= len(data) - found.nbytes - sum(each.size for each in damage) < SIZE
        assert damage
        if check or false != "field":
            assert len(found) >= len(made) - 2 - 12 * len(harmed)


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize("tail", [0, 5, SIZE - 8])
def test_a_loss_that_moves_a_false_magic_into_step(tmp_path, tail):
    made = make(400)
    made["body"][:, :2] = MAGIC[0]
    data = made.tobytes()[: -tail or None]
    for at in range(200 * SIZE, 201 * SIZE):
        for lost in (8, SIZE - 8, SIZE + 8):
            paths = write(tmp_path, data[:at] + data[at + lost :])
            assert_only_real(read(paths)[0], made)
            found = read(paths, check=is_sound)[0]
            assert_only_real(found, made)
            assert len(found) >= 392


@pytest.mark.parametrize("filler", [b"Z" * 5001, random.Random(0).randbytes(3_000_001)], ids=len)
def test_garbage_gives_no_rows(tmp_path, filler):
    made = make(100)
    found, damage = read(write(tmp_path, made[:50].tobytes() + filler + made[50:].tobytes()))
    assert_only_real(found, made)
    assert len(found) >= 92 and len(damage) == 1


def test_a_check_finds_what_keeps_the_alignment(tmp_path):
    made = make(50)
    data = made.tobytes()
    found, damage = read(write(tmp_path, data[:330] + data[330 + SIZE :]), check=is_sound)
    assert found.tobytes() == made[np.r_[0:10, 12:50]].tobytes()
    assert where(damage) == [("stretch", "s.slice_0", 320, SIZE)]


def test_zeros_at_the_end_are_damage_unless_slices_are_padded(tmp_path):
    made = make(20)
    made["echo"][9] = 0
    data = made[:10].tobytes() + bytes(3_000_001) + made[10:].tobytes() + bytes(7)
    paths = write(tmp_path, data + bytes(64), [10 * SIZE + 3_000_001, len(data)])
    found, damage = read(paths, padded=True)
    assert (found.tobytes(), damage) == (made.tobytes(), [])
    found, damage = read(paths[:1])
    assert found.tobytes() == made[:9].tobytes()
    assert where(damage) == [("stretch", "s.slice_0", 9 * SIZE, SIZE + 3_000_001)]


def test_damage_is_raised_by_default_after_the_rows_before_it(tmp_path):
    paths = write(tmp_path, make(10).tobytes()[:-1])
    reading = read_records(paths, DTYPE, magic=MAGIC)
    assert len(next(reading)) == 9
    with pytest.raises(FormatError, match="slice_0, offset 288: The last record is cut") as caught:
        next(reading)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert type(copy) is DamageError
    assert where([copy]) == [("tail", "s.slice_0", 288, 31)]


def test_urls_come_through_the_cache_and_keep_their_secrets(origin, cache):
    made = make(3000)
    data = made.tobytes()[:-1]
    parts = [data[at : at + 8001] for at in range(0, len(data), 8001)]
    urls = [f"{origin.add(f'/s_{n}.bin', part)}?token=hush{n}" for n, part in enumerate(parts)]
    for _ in range(2):
        found, damage = read(sorted(urls), cache=cache)
        assert found.tobytes() == made[:-1].tobytes()
        assert "s_11.bin" in str(damage[0]) and "hush" not in str(damage[0])
        assert len(origin.log) == len(urls)


@pytest.mark.parametrize("size", [8001, 200_001], ids=["within a block", "across blocks"])
def test_a_slice_that_is_still_arriving_is_not_asked_for_again(origin, cache, monkeypatch, size):
    monkeypatch.setattr(cache, "hint", lambda _: None)  # A hint may, or may not, keep it going.
    monkeypatch.setattr(_reader, "_BLOCK", 50_000)
    data = make(size // 8).tobytes()
    parts = [data[at : at + size] for at in range(0, len(data), size)]
    slow = Reply(pace=(size // 10, 0.01))
    urls = [origin.add(f"/s_{n}.bin", part, slow, slow) for n, part in enumerate(parts)]
    assert read(urls, cache=cache)[0].tobytes() == data
    assert len(origin.log) == len(urls) > 2


def test_only_urls_open_the_default_cache(tmp_path, origin):
    assert len(read(write(tmp_path, make(5).tobytes()))[0]) == 5
    assert not os.path.exists(os.environ["AIOCACHE_DIR"])
    assert len(read([origin.add("/records", make(5).tobytes())])[0]) == 5
    assert os.path.exists(os.environ["AIOCACHE_DIR"])


def test_other_names_are_read_in_the_order_given(tmp_path):
    data = make(10).tobytes()
    (tmp_path / "z9").write_bytes(data[:100])
    (tmp_path / "a1").write_bytes(data[100:])
    assert read([tmp_path / "z9", tmp_path / "a1"])[0].tobytes() == data


@pytest.mark.parametrize("false", [None, "field"])
def test_memory_is_bounded(tmp_path, false):
    paths = write(tmp_path, make(1_000_000, 0, false).tobytes())
    tracemalloc.start()
    try:
        count = sum(map(len, read_records(paths, DTYPE, magic=MAGIC)))
        assert (count, tracemalloc.get_traced_memory()[1] < 10 << 20) == (1_000_000, True)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("replacement", [b"", bytes(SIZE * 9000)], ids=len)
def test_a_slice_that_changes_meanwhile_is_an_error(tmp_path, replacement):
    paths = write(tmp_path, make(9000).tobytes())
    reading = read_records(paths, DTYPE, magic=MAGIC, batch_size=1000)
    next(reading)
    paths[0].write_bytes(replacement)
    with pytest.raises(CorruptDataError, match="changed while"):
        list(reading)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"slices": "one.slice_0"}, TypeError, r"pass \[url\]"),
        ({"slices": ["s_1", "s_01"]}, ValueError, "both slice 1"),
        ({"slices": ["/no/such/slice"]}, NotFoundError, "no such file"),
        ({"dtype": "u8"}, TypeError, "structured"),
        ({"dtype": [("a", "O")]}, TypeError, "no Python objects"),
        ({"magic": 0x5A5A}, TypeError, "to_bytes"),
        ({"magic": b"\0\0"}, ValueError, "not all zeros"),
        ({"magic": b"Z" * 33}, ValueError, "1 to 32 bytes"),
        ({"batch_size": 0}, ValueError, "at least 1"),
        ({"on_damage": "skip"}, TypeError, "a function"),
        ({"check": lambda found: True}, TypeError, "one bool for each"),
    ],
)
def test_bad_arguments(tmp_path, change, error, message):
    arguments = {"slices": write(tmp_path, make(3).tobytes()), "dtype": DTYPE, "magic": MAGIC}
    with pytest.raises(error, match=message):
        list(read_records(**{**arguments, **change}))
