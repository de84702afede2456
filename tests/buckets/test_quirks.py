"""What the real services do and their stand-ins do not, scripted after the vendors' documents."""

import gzip
import itertools

import botocore.loaders
import pytest
from azure.storage.blob import ContentSettings

from aiocache import CorruptDataError, FetchError
from aiocache.datasets import list_urls
from aiocache.fetchers.buckets.s3 import S3
from tests.buckets import servers
from tests.buckets.fakes import s3_error
from tests.origin import Reply, content
from tests.support import MB

TEXT = b"".join(b"line %d\n" % n for n in range(20_000))


@pytest.mark.parametrize("service", ["s3", "az"])
def test_a_range_beyond_the_stored_size_of_an_encoded_object(request, open_cache, service):
    store, packed = request.getfixturevalue(service), gzip.compress(TEXT)
    if service == "s3":
        store.api.put_object(Bucket=store.name, Key="a", Body=packed, ContentEncoding="gzip")
    else:
        settings = ContentSettings(content_encoding="gzip")
        store.api.upload_blob("a", packed, content_settings=settings)
    start = len(packed) + 5
    assert open_cache().get(store.root + "a", start=start, stop=start + 9) == TEXT[start:][:9]


@pytest.mark.parametrize("encoding", ["gzip,aws-chunked", "aws-chunked, gzip"])
def test_an_uploads_framing_is_no_encoding(scripted_s3, open_cache, encoding):
    scripted_s3.always["*"] = Reply(200, {"Content-Encoding": encoding}, gzip.compress(TEXT))
    assert open_cache().get("s3://bucket/a") == TEXT


def test_a_transcoded_object_is_never_continued_by_a_range(gs, open_cache, quick_retries):
    """Its ranges count stored bytes, so a cut at the stored size would look like the end."""
    stored, cuts = 50_000, [50_000]

    def answer(seen):
        if int(seen.headers.get("range", "bytes=0-")[6:].partition("-")[0]) >= stored:
            return Reply(416, {"Content-Range": f"bytes */{stored}"})
        headers = {"ETag": "CAE=", "x-goog-stored-content-encoding": "gzip"}
        return Reply(200, headers, TEXT, framing="chunked", cut=cuts.pop() if cuts else None)

    gs.api.origin.always["*"] = answer
    cache = open_cache()
    assert cache.get("gs://bucket/a") == TEXT
    assert cache.get("gs://bucket/b", start=60_000, stop=60_009) == TEXT[60_000:60_009]


def test_requester_pays_is_explained(gs, open_cache):
    said = "Bucket is a requester pays bucket but no user project provided."
    gs.api.origin.always["*"] = Reply(400, body=said.encode())
    with pytest.raises(FetchError, match="GS_USER_PROJECT"):
        open_cache().get("gs://bucket/a")


def test_a_hub_file_is_one_version_whichever_host_serves_it(hf, open_cache, quick_retries):
    data, tags, cdn = content(MB), itertools.count(), hf.api.cdn
    url, cuts = hf.put("a", data), []

    def serve(seen):
        tag, cut = f'"{next(tags)}"', cuts.pop() if cuts else None
        return Reply(body=hf.api.objects["a"], headers={"ETag": tag}, etag=False, cut=cut)

    cdn.always["*"] = serve
    cache = open_cache()
    assert cache.get(url, stop=10) + cache.get(url, start=10, stop=20) == data[:20]
    hf.put("a", content(MB, 1))
    with pytest.raises(CorruptDataError, match="changed"):
        cache.get(url, start=20, stop=30)
    cdn.log.clear()
    cuts.append(MB // 2)
    assert cache.get(url) == content(MB, 1)
    # A link that changes its own ETag is asked for anew.
    assert [seen.headers.get("range") for seen in cdn.log] == [None, *[f"bytes={MB // 2}-"] * 2]
    assert open_cache(revalidate_after=0).get(url) == content(MB, 1)
    assert len(cdn.log) == 3


def test_a_link_that_the_hubs_storage_refuses_is_asked_for_anew(hf, open_cache):
    first, second = hf.fill("ab")
    hf.api.cdn.scripts["/main/a"] = [Reply(403)]
    hf.api.cdn.always["/main/b"] = Reply(403)
    cache = open_cache()
    assert cache.get(first) == b"a"
    with pytest.raises(FetchError, match=r"another host, which refused.*proxy"):
        cache.get(second)


def test_the_hubs_download_allowance(hf, open_cache):
    hf.api.origin.always["*"] = Reply(402, {"X-Error-Code": "EgressLimitReached"})
    with pytest.raises(FetchError, match="download allowance"):
        open_cache().get(hf.root + "a")


def test_folders_that_a_mount_made_are_left_out(az, open_cache):
    az.api.upload_blob("train/cats", b"", metadata={"hdi_isfolder": "true"})
    urls = [az.put("train/cats/a", b"data"), az.put("train/empty", b"")]
    assert list_urls(az.root, cache=open_cache()) == urls


@pytest.mark.parametrize(
    ("status", "more", "region"),
    [
        (400, "<Message>The af-south-1 location constraint is incompatible", "af-south-1"),
        (400, "<Message>The unspecified location constraint is incompatible", "us-east-1"),
        (301, "<Endpoint>b.s3-sa-east-1.amazonaws.com</Endpoint>", "sa-east-1"),
        (301, "<Endpoint>s3.ca-west-1.amazonaws.com</Endpoint>", "ca-west-1"),
        (301, "<Endpoint>s3-us-west-2.s3.amazonaws.com</Endpoint>", "us-east-1"),
    ],
)
def test_a_region_named_only_in_the_body(scripted_s3, open_cache, status, more, region):
    code = "PermanentRedirect" if status == 301 else "IllegalLocationConstraintException"
    scripted_s3.add("/bucket/a", b"data", s3_error(status, code, more))
    assert open_cache().get("s3://bucket/a") == b"data"
    assert f"/{region}/s3/" in scripted_s3.log[1].headers["authorization"]


def test_a_region_that_is_not_named_is_asked_for(scripted_s3, open_cache):
    scripted_s3.always["*"] = s3_error(301, "PermanentRedirect")
    with pytest.raises(FetchError, match=r"another region.*AWS_REGION"):
        open_cache().get("s3://bucket/a")


def test_every_partition_has_botocores_name_and_domain(setenv):
    for partition in botocore.loaders.Loader().load_data("partitions")["partitions"]:
        for region in partition["regions"]:
            real = "us-east-1" if region == "aws-global" else region
            if not real.endswith("-global"):
                setenv(AWS_REGION=region)
                url = f"https://bucket.s3.{real}.{partition['outputs']['dnsSuffix']}/a"
                assert (S3().endpoint, S3().locate("bucket", "a")) == (partition["id"], (url, real))


def test_an_address_cannot_have_a_bucket_before_it(setenv, tmp_path):
    (tmp_path / "aws-config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    for endpoint in "http://127.0.0.1:1", "http://[::1]:1":
        setenv(AWS_ENDPOINT_URL=endpoint)
        assert S3().locate("bucket", "a").url == f"{endpoint}/bucket/a"


def test_keys_with_no_expiry_are_read_again(setenv, tmp_path):
    setenv(AWS_ENDPOINT_URL="http://127.0.0.1:1")
    service, found = S3(), []
    for name in servers.ACCESS_KEY, "rotated":
        keys = f"[default]\naws_access_key_id={name}\naws_secret_access_key=hush"
        (tmp_path / "aws-credentials").write_text(keys)
        found.append(service.find_credentials(afresh=False).secret)
    assert found[0] != found[1]
