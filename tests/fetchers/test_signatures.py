"""What is dropped from a URL's key as a signature, and what only looks like one."""

import base64
import datetime
import random
from urllib.parse import quote

import pytest

from aiocache.fetchers.urls import identity
from tests.buckets import servers
from tests.origin import Reply

#: As the providers' documents show them.
SIGNED = [
    "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=A%2Fs3&X-Amz-Date={n}&X-Amz-Expires=9"
    "&X-Amz-Signature={hex32}&X-Amz-SignedHeaders=host&X-Amz-Security-Token={b32}",
    "X-Goog-Credential=a{n}&X-Goog-Date={n}&x-goog-signature={hex256}",
    "AWSAccessKeyId=A&Expires={n}&Signature={b20}",
    "GoogleAccessId=a%40b.com&Expires={n}&Signature={b256}",
    "Expires={n}&Signature={cloudfront}&Key-Pair-Id=K{n}",
    "Policy={cloudfront}&Signature={cloudfront}&Key-Pair-Id=K{n}",
    "Expires={n}&KeyName=key&Signature={cdn}",
    "OSSAccessKeyId=L{n}&Expires={n}&Signature={b20}&security-token={b32}",
    "x-oss-signature-version=OSS4-HMAC-SHA256&x-oss-date={n}&x-oss-signature={hex32}",
    "x-oss-signature-version=OSS2&x-oss-expires={n}&x-oss-signature={b32}",
    "q-ak=A{n}&q-sign-time={n}%3B{n}&q-key-time={n};{n}&q-header-list=&q-signature={hex20}",
    "sv=2024-11-04&se=2030-01-01T00%3A00%3A00Z&sp=r&sig={b32}",
    "sv=2012-02-12&si=policy{n}&sig={unquoted}",
]


def sign(query, seed):
    raw = {size: random.Random(seed).randbytes(size) for size in (20, 32, 256)}
    text = {size: base64.b64encode(each).decode() for size, each in raw.items()}
    return query.format(
        n=1_800_000_000 + seed,
        cloudfront=text[256].translate(str.maketrans("+=/", "-_~")),
        cdn=base64.urlsafe_b64encode(raw[20]).decode(),
        unquoted=text[32],
        **{f"hex{size}": each.hex() for size, each in raw.items()},
        **{f"b{size}": quote(each, "") for size, each in text.items()},
    )


@pytest.mark.parametrize("query", SIGNED)
def test_a_url_signed_anew_is_a_hit(origin, cache, query):
    origin.always["*"] = lambda seen: Reply(body=seen.path.encode())
    first = f"/a?versionId=1&{sign(query, 1)}"
    assert cache.get(origin.base + first) == first.encode()
    assert cache.get(f"{origin.base}/a?versionId=1&{sign(query, 2)}") == first.encode()
    assert cache.get(f"{origin.base}/a?versionId=2&{sign(query, 1)}") != first.encode()
    assert {identity(f"http://h/a?{sign(query, seed)}") for seed in range(50)} == {"http://h/a"}


def test_what_the_vendors_libraries_sign_is_recognised():
    boto3 = pytest.importorskip("boto3")
    from azure.storage.blob import generate_blob_sas
    from botocore.config import Config

    for version in "s3", "s3v4":
        client = boto3.Session("id", "secret", "token", "eu-west-1").client(
            "s3", endpoint_url="http://127.0.0.1:1", config=Config(signature_version=version)
        )
        url = client.generate_presigned_url("get_object", {"Bucket": "b", "Key": "k"})
        assert identity(url) == "http://127.0.0.1:1/b/k"
    until = datetime.datetime(2040, 1, 1, tzinfo=datetime.UTC)
    sas = generate_blob_sas("a", "c", "b", None, servers.ACCOUNT_KEY, permission="r", expiry=until)
    assert identity(f"http://h/c/b?{sas}") == "http://h/c/b"


@pytest.mark.parametrize(
    "query",
    [
        *(f"{name}={{}}" for name in ("signature", "sig", "expires", "policy", "X-Amz-Date")),
        "st={}&se=5&sv=2&sig=a",
        "st={}&se=5&sv=2024-11-04&sig=a",
        f"st={{}}&se=5&sv=2&sig={'a' * 43}%3D",
        "keyname={}&signature=bold&expires=1800000000",
        f"keyname={{}}&signature={'a' * 28}",
        "policy={}&signature=a&key-pair-id=b",
        "AWSAccessKeyId=a&Signature={}&Expires=1800000000",
        "q-signature={}",
        "x-oss-signature={}",
        "X-Amz-Signature={}",
        "X-Goog-Signature={}",
    ],
)
def test_what_is_only_named_like_a_signature_stays_in_the_key(origin, cache, query):
    origin.always["*"] = lambda seen: Reply(body=seen.path.encode())
    paths = [f"/a?{query.format(n)}" for n in (1, 2)]
    assert cache.get_many(origin.base + path for path in paths) == [p.encode() for p in paths]
