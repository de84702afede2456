"""One timed download from S3, by one contender. It is a script, as s3fs has its own interpreter.

    python s3_peers.py CONTENDER WIDTH COUNT FOLDER

It prints the seconds, by the clock and of CPU. A COUNT of 0 stands for the one large object.
"""

import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

BUCKET, SMALL, LARGE = "bench", 100_000, 10**9

#: Gives how many bytes it has downloaded.
Work = Callable[[], int]


def ours(width: int, keys: list[str], folder: str) -> Work:
    from aiocache import SyncCache

    cache = SyncCache(folder, disk="8GB")
    cache.get(f"s3://{BUCKET}/first")
    if keys:
        return lambda: sum(map(len, cache.get_many([f"s3://{BUCKET}/{key}" for key in keys])))
    return lambda: cache.prefetch([f"s3://{BUCKET}/large"]).downloaded_bytes


def s3fs(width: int, keys: list[str], folder: str) -> Work:
    from s3fs import S3FileSystem

    system = S3FileSystem(config_kwargs={"max_pool_connections": width})
    system.cat(f"{BUCKET}/first")
    paths = [f"{BUCKET}/{key}" for key in keys]
    return lambda: sum(map(len, system.cat(paths, batch_size=width).values()))


def boto3(width: int, keys: list[str], folder: str) -> Work:
    from boto3 import client
    from boto3.s3.transfer import TransferConfig
    from botocore.config import Config

    s3 = client("s3", config=Config(max_pool_connections=width))

    def get(key: str) -> bytes:
        return s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def small() -> int:
        with ThreadPoolExecutor(width) as pool:
            return sum(map(len, list(pool.map(get, keys))))

    def large() -> int:
        config = TransferConfig(max_concurrency=width, multipart_chunksize=32 << 20)
        config.io_chunksize = 1 << 20
        s3.download_file(BUCKET, "large", f"{folder}/large", Config=config)
        return os.path.getsize(f"{folder}/large")

    get("first")
    return small if keys else large


def main(name: str, width: str, count: str, folder: str) -> None:
    keys = [f"small/{number}" for number in range(int(count))]
    work = {"ours": ours, "s3fs": s3fs, "boto3": boto3}[name](int(width), keys, folder)
    began, used = time.perf_counter(), time.process_time()
    received = work()
    print(time.perf_counter() - began, time.process_time() - used)
    assert received == (len(keys) * SMALL or LARGE)


if __name__ == "__main__":
    main(*sys.argv[1:])
