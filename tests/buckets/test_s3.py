import calendar
import json
import re
import threading
import time
from hashlib import sha256

import botocore.auth
import botocore.session
import pytest
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from hypothesis import given
from hypothesis import strategies as st

from aiocache import FetchError, HttpOptions
from aiocache.datasets import list_urls
from aiocache.fetchers.buckets.base import quoted
from aiocache.fetchers.buckets.s3 import S3
from aiocache.fetchers.buckets.sigv4 import AwsKeys
from tests.buckets import servers
from tests.buckets.fakes import s3_error
from tests.origin import Reply, content
from tests.support import MB

NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}


@given(st.text(min_size=1), st.sampled_from([None, "to/ken=="]))
def test_signatures_are_botocores(key, token):
    url, headers = f"https://b.s3.test:9/{quoted(key)}?a=%2F&b=2", {"X-Amz-Own": " a   b"}
    request = AWSRequest("GET", url, dict(headers))
    signer = botocore.auth.S3SigV4Auth(Credentials("id", "secret", token), "s3", "eu-north-1")
    signer.add_auth(request)
    then = time.strptime(request.headers["X-Amz-Date"], "%Y%m%dT%H%M%SZ")
    AwsKeys("id", "secret", token).sign(url, "eu-north-1", headers, calendar.timegm(then))
    assert headers["Authorization"] == request.headers["Authorization"]


CONFIG = """
[default]
region = us-west-2
[profile own]
region = eu-west-3
endpoint_url = http://127.0.0.1:1/base/
[profile "by service"]
region = eu-west-3
endpoint_url = http://127.0.0.1:1
services = mine
[services mine]
s3 =
  endpoint_url = http://127.0.0.1:2
[profile virtual]
region = us-west-2
endpoint_url = https://objects.test
s3 =
  addressing_style = virtual
[profile path]
region = us-west-2
s3 =
  addressing_style = path
  use_dualstack_endpoint = true
"""


class _Seen(Exception):
    pass


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"AWS_DEFAULT_REGION": "cn-north-1"},
        {"AWS_DEFAULT_REGION": "us-gov-west-1", "AWS_USE_FIPS_ENDPOINT": "true"},
        {"AWS_USE_DUALSTACK_ENDPOINT": "true"},
        {"AWS_PROFILE": "own"},
        {"AWS_PROFILE": "own", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"},
        {"AWS_PROFILE": "by service"},
        {"AWS_PROFILE": "by service", "AWS_ENDPOINT_URL": "http://127.0.0.1:3"},
        {"AWS_ENDPOINT_URL": "http://127.0.0.1:3", "AWS_ENDPOINT_URL_S3": "http://127.0.0.1:4"},
        {"AWS_PROFILE": "virtual"},
        {"AWS_PROFILE": "path"},
    ],
    ids=str,
)
def test_objects_are_where_botocore_would_look(settings, setenv, tmp_path):
    """Nothing is sent: botocore is stopped once it has built its request."""

    def stop(request, **_):
        raise _Seen(request.url)

    (tmp_path / "aws-config").write_text(CONFIG)
    setenv(AWS_ACCESS_KEY_ID="a", AWS_SECRET_ACCESS_KEY="b", **settings)
    client = botocore.session.Session().create_client("s3")
    client.meta.events.register("request-created", stop)
    for bucket in "plain", "with.dots", "Old_Style":
        with pytest.raises(_Seen) as seen:
            client.get_object(Bucket=bucket, Key="a b/~c+d")
        assert S3().locate(bucket, "a b/~c+d").url == str(seen.value)


def test_keys_are_a_stored_format(open_cache, setenv):
    def key(url, **options):
        return open_cache(offline=True, **options)._handle.keys.of_url(url)

    def of(endpoint, url):
        return sha256(f"\0bucket\0{endpoint}\0{url}".encode()).digest()[:15] + b"\0"

    setenv(AZURE_STORAGE_ACCOUNT="acct", AWS_REGION="eu-west-1")
    assert key("s3://b/k?#") == key("S3://b/k?#") == of("aws", "s3://b/k?#")
    assert key("s3://b/k", key=str) == of("aws", "s3://b/k")
    assert key("gs://b/k") == of("https://storage.googleapis.com", "gs://b/k")
    assert key("az://b/k") == of("https://acct.blob.core.windows.net", "az://b/k")
    assert key("hf://o/n/k") == of("https://huggingface.co", "hf://models/o/n@main/k")
    assert key("hf://datasets/o/n@refs/pr/1/k") == key("hf://datasets/o/n@refs%2Fpr%2F1/k")
    setenv(AWS_REGION="cn-north-1")
    assert key("s3://b/k") == of("aws-cn", "s3://b/k")
    setenv(AWS_ENDPOINT_URL="HTTPS://Objects.test:443/")
    assert key("s3://b/k") == of("https://objects.test", "s3://b/k")


def test_one_url_at_two_endpoints_is_two_objects(origins, setenv, open_cache):
    for data in b"one", b"two":
        (origin := origins()).add("/bucket/key", data)
        setenv(**servers.s3_settings(origin.base))
        assert open_cache().get("s3://bucket/key") == data


def test_a_profile_gives_endpoint_and_keys(s3, minio, setenv, tmp_path, open_cache):
    url = s3.put("a", b"data")
    setenv(**dict.fromkeys(servers.s3_settings(minio)), AWS_PROFILE="work")
    (tmp_path / "aws-config").write_text(f"[profile work]\nendpoint_url = {minio}\n")
    (tmp_path / "aws-credentials").write_text(
        f"[work]\naws_access_key_id={servers.ACCESS_KEY}\naws_secret_access_key={servers.SECRET_KEY}"
    )
    assert open_cache().get(url) == b"data"


def test_a_role_is_assumed(s3, setenv, tmp_path, open_cache):
    url = s3.put("a", b"data")
    setenv(**NO_KEYS, AWS_PROFILE="role")
    (tmp_path / "aws-config").write_text(
        "[profile role]\nrole_arn = arn:aws:iam::000000000000:role/reader\nsource_profile = me\n"
        f"[profile me]\naws_access_key_id={servers.ACCESS_KEY}\n"
        f"aws_secret_access_key={servers.SECRET_KEY}"
    )
    assert open_cache().get(url) == b"data"


def test_the_right_region_is_found_once(s3, setenv, open_cache):
    urls = s3.fill("abc")
    setenv(AWS_DEFAULT_REGION="ap-south-1")
    cache = open_cache()
    assert [cache.get(url) for url in urls] == [b"a", b"b", b"c"]
    assert cache.stats().requests == 4


@pytest.mark.parametrize("status", [301, 307, 400])
def test_a_region_redirect_is_signed_anew(scripted_s3, origins, open_cache, status):
    elsewhere = origins()
    headers = {"x-amz-bucket-region": "sa-east-1", "Location": elsewhere.base}
    scripted_s3.add("/bucket/a", b"data", s3_error(status, "PermanentRedirect", headers=headers))
    assert open_cache().get("s3://bucket/a") == b"data"
    regions = [seen.headers["authorization"].split("/")[2] for seen in scripted_s3.log]
    assert (regions, elsewhere.log) == ([servers.REGION, "sa-east-1"], [])


def test_a_public_prefix_needs_no_credentials_and_the_rest_says_so(s3, setenv, open_cache):
    public, private = s3.fill(["public/a", "private/a"])
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    rule["Resource"] = f"arn:aws:s3:::{s3.name}/public/*"
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    s3.api.put_bucket_policy(Bucket=s3.name, Policy=policy)
    setenv(**NO_KEYS)
    cache = open_cache()
    assert cache.get(public) == b"public/a"
    with pytest.raises(FetchError, match=r"No credentials for S3 were found.*AWS_PROFILE"):
        cache.get(private)
    cache.clear()
    setenv(AWS_ACCESS_KEY_ID="wrong", AWS_SECRET_ACCESS_KEY="wrong", AWS_NO_SIGN_REQUEST="YES")
    assert open_cache().get(public) == b"public/a"


def test_a_denied_key_and_a_wrong_secret_are_told_apart(s3, setenv, open_cache):
    allowed, denied = s3.fill(["yes", "no"])
    rule = {"Effect": "Allow", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{s3.name}/yes"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    role = {"RoleArn": "arn:aws:iam::000000000000:role/reader", "RoleSessionName": "test"}
    sts = botocore.session.Session().create_client("sts")
    keys = sts.assume_role(**role, Policy=policy)["Credentials"]
    setenv(AWS_ACCESS_KEY_ID=keys["AccessKeyId"], AWS_SESSION_TOKEN=keys["SessionToken"])
    cache = open_cache()
    with pytest.raises(FetchError, match=r"wrong or expired \(SignatureDoesNotMatch\)") as caught:
        cache.get(allowed)
    assert keys["SessionToken"][:40] not in str(caught.value)
    setenv(AWS_SECRET_ACCESS_KEY=keys["SecretAccessKey"])
    cache = open_cache()
    assert cache.get(allowed) == b"yes"
    with pytest.raises(FetchError, match=r"may not read this object \(AccessDenied\).*GetObject"):
        cache.get(denied)
    with pytest.raises(FetchError, match=r"may not list this prefix.*ListBucket"):
        list_urls(s3.root, cache=cache)


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [
        (403, "InvalidObjectState", "archived.*Restore"),
        (403, "RequestTimeTooSkewed", "clock"),
        (400, "InvalidRequest", r"refused the request \(InvalidRequest\)"),
    ],
)
def test_a_refusal_is_explained_and_not_retried(scripted_s3, open_cache, status, code, said):
    scripted_s3.always["*"] = s3_error(status, code, "<Token-0>hush</Token-0>")
    with pytest.raises(FetchError, match=said) as caught:
        open_cache().get("s3://bucket/a")
    assert (caught.value.status, len(scripted_s3.log)) == (status, 1)
    assert "hush" not in str(caught.value)


def test_throttling_is_retried(scripted_s3, open_cache, quick_retries):
    replies = (503, "SlowDown"), (400, "Throttling"), (400, "RequestTimeout"), (500, "Internal")
    replies += ((400, "KMS.ThrottlingException"),)
    scripted_s3.add("/bucket/a", b"data", *(s3_error(*each) for each in replies))
    cache = open_cache()
    assert cache.get("s3://bucket/a") == b"data"
    assert (cache.stats().retries, cache.stats().throttled) == (5, 3)


def test_a_cut_body_is_continued_and_versions_never_join(scripted_s3, open_cache, quick_retries):
    old, new, cache = content(MB), content(MB, 1), open_cache()
    scripted_s3.add("/bucket/a", old, Reply(cut=MB // 2))
    assert cache.get("s3://bucket/a") == old
    assert scripted_s3.log[1].headers["range"] == f"bytes={MB // 2}-"
    scripted_s3.add("/bucket/b", new, Reply(body=old, cut=MB // 2, headers={"ETag": '"old"'}))
    assert cache.get("s3://bucket/b") == new


def test_headers_are_signed_and_the_auth_hook_is_left_out(s3, minio, setenv, open_cache):
    def auth(url, refresh):
        raise AssertionError

    url, http = s3.put("a", b"data"), HttpOptions(headers={minio: {"x-amz-own": "1"}}, auth=auth)
    setenv(AWS_REQUEST_PAYER="requester")
    assert open_cache(http=http).get(url) == b"data"


def test_buckets_of_one_server_share_its_limit(scripted_s3, open_cache):
    scripted_s3.always["*"] = Reply(body=b"x", delay=0.01)
    urls = [f"s3://bucket{n % 4}/{n}" for n in range(40)]
    assert open_cache(http=HttpOptions(per_host=2)).get_many(urls) == [b"x"] * 40
    assert scripted_s3.peak <= 2


def test_prefetch_has_as_many_in_flight_as_for_http(scripted_s3, open_cache):
    scripted_s3.always["*"] = Reply(body=b"x", wait=threading.Barrier(24))
    report = open_cache(http=HttpOptions(retries=0)).prefetch(f"s3://bucket/{n}" for n in range(24))
    assert (report.downloaded, scripted_s3.peak) == (24, 24)


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("s3://", "no valid bucket"),
        ("s3://me:hush-hush@bucket/a", "no valid bucket"),
        ("s3://bucket\r\nX: y/a", "no valid bucket"),
        ("s3://bucket/\udcff", "not valid Unicode"),
        ("az://container/a", "AZURE_STORAGE_ACCOUNT"),
        ("hf://datasets/name", "names no repository"),
        ("hf://dataset/owner/name/a", "names no repository"),
        ("oss://bucket/a", "register"),
    ],
)
def test_a_bad_url_is_refused_without_a_request(scripted_s3, setenv, open_cache, url, said):
    setenv(HF_ENDPOINT=scripted_s3.base)
    with pytest.raises(FetchError, match=said) as caught:
        open_cache().get(url)
    assert "hush" not in str(caught.value) and not scripted_s3.log


def test_bad_settings_matter_only_to_their_service(origin, setenv, tmp_path, open_cache):
    setenv(AWS_ENDPOINT_URL="http://me:hush@127.0.0.1:1")
    with pytest.raises(FetchError, match="AWS_ENDPOINT_URL or endpoint_url is not an") as caught:
        open_cache().get("s3://bucket/a")
    (config := tmp_path / "aws-config").write_text("aws_secret_access_key = hush")
    cache = open_cache()
    assert cache.get(origin.add("/a", b"data")) == b"data"
    with pytest.raises(FetchError, match=re.escape(f"{config} is not a valid")) as also:
        cache.get("s3://bucket/a")
    assert "hush" not in f"{caught.value}{also.value}"
