"""Tables for the tests, as bytes."""

import csv
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq


def rows(count, first=0, size=40):
    numbers = range(first, first + count)
    return [{"id": n, "text": random.Random(n).randbytes(size // 2).hex()} for n in numbers]


def table_of(given):
    return pa.Table.from_pylist(given) if isinstance(given, list) else given


def parquet(given, group=50, **options):
    pq.write_table(table_of(given), file := io.BytesIO(), group, **options)
    return file.getvalue()


def arrow(given, group=50, new=pa.ipc.new_file, **options):
    table, file = table_of(given), io.BytesIO()
    with new(file, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, group)
    return file.getvalue()


def arrows(given, group=50):
    return arrow(given, group, pa.ipc.new_stream)


def jsonl(given):
    return "".join(json.dumps(row) + "\n" for row in given).encode()


def delimited(given, delimiter=","):
    writer = csv.DictWriter(file := io.StringIO(), given[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(given)
    return file.getvalue().encode()


def serve(origin, files, count, size=40, group=50, prefix=""):
    """The URLs of Parquet files of `count` rows each, numbered through."""
    bodies = (parquet(rows(count, n * count, size), group) for n in range(files))
    return [origin.add(f"{prefix}/{n}.parquet", body) for n, body in enumerate(bodies)]


def sent(origin):
    return sum(seen.sent for seen in origin.log)


def ids(batch):
    return [int(row["id"]) for row in batch]
