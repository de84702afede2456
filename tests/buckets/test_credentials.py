"""Finding and refreshing credentials, through the vendors' own libraries."""

import datetime
import json
import os
import ssl
import threading
import time
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme
from azure.storage.blob import generate_container_sas
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from aiocache import FetchError, HttpOptions, NotFoundError
from aiocache.datasets import list_urls
from aiocache.fetchers.buckets import credentials
from aiocache.fetchers.buckets.base import Found
from aiocache.fetchers.buckets.s3 import S3
from tests.buckets import servers
from tests.buckets.fakes import as_json, s3_error
from tests.origin import Reply
from tests.support import in_forks, run_python, until


class Process:
    """A `credential_process` that counts its runs, and waits while the file `hold` exists."""

    def __init__(self, folder):
        self.keys, self.hold, self._runs = folder / "keys", folder / "hold", folder / "runs"
        self._runs.touch()
        script = "echo >>runs; while [ -e hold ]; do sleep 0.01; done; cat keys"
        line = f"credential_process = sh -c 'cd {folder}; {script}'"
        (folder / "aws-config").write_text(f"[default]\n{line}\n")

    def give(self, name, minutes=5):
        """botocore asks again whenever less than ten minutes are left."""
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=minutes)
        keys = {"AccessKeyId": name, "SecretAccessKey": "hush-hush", "SessionToken": "hush-token"}
        self.keys.write_text(json.dumps({"Version": 1, "Expiration": expiry.isoformat(), **keys}))

    @property
    def runs(self):
        return self._runs.stat().st_size


@pytest.fixture
def process(scripted_s3, setenv, tmp_path):
    setenv(AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None)
    scripted_s3.always["*"] = lambda seen: Reply(body=signer_of(seen).encode())
    made = Process(tmp_path)
    yield made
    made.hold.unlink(missing_ok=True)


@pytest.fixture
def clock(monkeypatch):
    """The clock by which credentials age. `ahead` is in seconds."""
    fake = types.SimpleNamespace(ahead=0, monotonic=time.monotonic)
    fake.time = lambda: time.time() + fake.ahead
    monkeypatch.setattr(credentials, "time", fake)
    return fake


def signer_of(seen):
    return seen.headers["authorization"].partition("=")[2].partition("/")[0]


def objects(count, name="o"):
    return [f"s3://bucket/{name}{n}" for n in range(count)]


def test_a_refresh_holds_up_no_request(process, clock, open_cache):
    process.give("first")
    cache = open_cache()
    assert cache.get("s3://bucket/a") == b"first"
    before = process.runs
    process.give("second")
    process.hold.touch()
    clock.ahead = 80
    assert cache.get_many(objects(20)) == [b"first"] * 20
    until(lambda: process.runs > before)
    assert cache.get("s3://bucket/b") == b"first"
    process.hold.unlink()
    later = iter(objects(10_000, "later"))
    until(lambda: cache.get(next(later)) == b"second")
    assert process.runs == before + 1


def test_expired_credentials_are_not_sent(process, clock, open_cache):
    process.give("first")
    cache = open_cache()
    cache.get("s3://bucket/a")
    process.give("second")
    clock.ahead = 301
    assert cache.get_many(objects(20)) == [b"second"] * 20


def test_revoked_credentials_are_renewed_once_for_all(process, scripted_s3, open_cache):
    process.give("first", minutes=600)
    cache = open_cache()
    cache.get("s3://bucket/a")
    process.give("second", minutes=600)
    answers = {"first": s3_error(400, "ExpiredToken"), "second": Reply(body=b"data")}
    scripted_s3.always["*"] = lambda seen: answers[signer_of(seen)]
    assert cache.get_many(objects(50)) == [b"data"] * 50
    assert process.runs == 2


def test_many_refusals_cause_few_look_ups(process, scripted_s3, open_cache, monkeypatch):
    monkeypatch.setattr(credentials, "_BACKOFF", 1e6)
    process.give("wrong", minutes=600)
    scripted_s3.always["*"] = s3_error(403, "InvalidAccessKeyId")
    cache = open_cache()
    for url in objects(10):
        with pytest.raises(FetchError, match="wrong or expired"):
            cache.get(url)
    assert (process.runs, len(scripted_s3.log)) == (2, 10)


def test_a_failing_process_is_reported_and_then_tried_again(process, open_cache, monkeypatch):
    monkeypatch.setattr(credentials, "_BACKOFF", 0)
    cache = open_cache()
    with pytest.raises(FetchError, match=r"credentials for S3 cannot be loaded.*No such file"):
        cache.get("s3://bucket/a")
    process.give("first")
    assert cache.get("s3://bucket/a") == b"first"


def test_a_failed_refresh_leaves_the_old_credentials_in_use(process, open_cache):
    process.give("first")
    cache = open_cache()
    cache.get("s3://bucket/a")
    process.keys.unlink()
    before, later = process.runs, iter(objects(10_000))

    def has_tried_twice():
        assert cache.get(next(later)) == b"first"
        cache._handle.settings.schemes.services["s3"].grant.refresh_at = 0
        return process.runs > before + 1

    until(has_tried_twice)


def test_forked_workers_go_on_with_the_parents_credentials(process, clock, open_cache):
    process.give("first")
    cache = open_cache()
    cache.get("s3://bucket/a")
    process.give("second")

    def work(number):
        inherited = cache.get(f"s3://bucket/{number}")
        clock.ahead = 301
        return inherited, cache.get(f"s3://bucket/later{number}")

    assert in_forks(2, work) == [(b"first", b"second")] * 2


def test_a_child_forked_during_a_look_up_makes_its_own(scripted_s3, open_cache, monkeypatch):
    entered, forked, parent = threading.Event(), threading.Event(), os.getpid()
    scripted_s3.always["*"] = Reply(body=b"data")

    def find(self, afresh):
        if os.getpid() == parent:
            entered.set()
            forked.wait(60)
        return Found(None)

    monkeypatch.setattr(S3, "find_credentials", find)
    cache = open_cache()
    cache.hint(["s3://bucket/a"])
    assert entered.wait(20)
    began = time.monotonic()
    assert in_forks(1, lambda _: cache.get("s3://bucket/b")) == [b"data"]
    assert time.monotonic() - began < 8
    forked.set()
    assert cache.get("s3://bucket/a") == b"data"


def test_a_missing_extra_is_named(origin, setenv, directory, tmp_path):
    setenv(
        AWS_ENDPOINT_URL=origin.base,
        STORAGE_EMULATOR_HOST=origin.base,
        GOOGLE_APPLICATION_CREDENTIALS=tmp_path / "key.json",
        AZURE_STORAGE_SERVICE_ENDPOINT=origin.base.replace("http", "https"),
        HF_ENDPOINT=origin.base,
    )
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["botocore", "google", "azure", "huggingface_hub"]))
        from aiocache import SyncCache
        with SyncCache(sys.argv[1]) as cache:
            urls = ["s3://b/k", "gs://b/k", "az://b/k", "hf://datasets/o/n/k"]
            print(*cache.get_many(urls, return_exceptions=True), sep="\\n")
    """
    lines = run_python(code, directory).splitlines()
    for line, extra in zip(lines, ["s3", "gcs", "azure", "hf"], strict=True):
        assert f"Install aiocache-loader with its extra [{extra}]" in line
    assert not origin.log


@pytest.fixture
def google_tokens(setenv, tmp_path):
    """A service account whose token endpoint gives t1, t2 and so on. Yields those given."""
    issued = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            issued.append(f"t{len(issued) + 1}")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"access_token": issued[-1], "expires_in": 3600}).encode())

        def log_message(self, *args):
            pass

    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        account = {"type": "service_account", "project_id": "test", "private_key": key.decode()}
        account["client_email"] = "reader@test.invalid"
        account["token_uri"] = f"http://127.0.0.1:{server.server_port}/token"
        (tmp_path / "key.json").write_text(json.dumps(account))
        setenv(GOOGLE_APPLICATION_CREDENTIALS=tmp_path / "key.json")
        yield issued
        server.shutdown()


def test_a_google_token_is_renewed_when_refused_and_when_old(gs, google_tokens, clock, open_cache):
    cache = open_cache()
    for token, clock.ahead in ("t1", 0), ("t2", 0), ("t3", 3600):
        gs.api.tokens = {token}
        keys = [f"{token}/{n}" for n in range(10)]
        gs.api.origin.log.clear()
        assert cache.get_many(gs.fill(keys)) == [key.encode() for key in keys]
    assert (google_tokens, len(gs.api.origin.log)) == (["t1", "t2", "t3"], 10)


def test_google_refusals(gs, setenv, tmp_path, open_cache, quick_retries):
    url, fake = gs.put("a", b"data"), gs.api
    fake.tokens = set()
    with pytest.raises(FetchError, match=r"No credentials for Cloud Storage.*gcloud auth"):
        open_cache().get(url)
    setenv(GOOGLE_APPLICATION_CREDENTIALS=tmp_path / "none.json")
    with pytest.raises(FetchError, match=r"cannot be loaded.*none\.json was not found"):
        open_cache().get(url)
    setenv(GS_NO_SIGN_REQUEST="YES", GS_USER_PROJECT="payer")
    fake.tokens = None
    fake.origin.scripts["/download/storage/v1/b/bucket/o/a"] = [
        fake.error(403, "rateLimitExceeded")
    ]
    assert open_cache().get(url) == b"data"
    assert fake.origin.log[-1].path.endswith("&userProject=payer")


def test_azure_by_key_by_sas_and_with_neither(az, azurite, setenv, open_cache):
    urls = az.fill("abcd")
    setenv(
        AZURE_STORAGE_CONNECTION_STRING=None,
        AZURE_STORAGE_ACCOUNT=servers.ACCOUNT,
        AZURE_STORAGE_SERVICE_ENDPOINT=f"{azurite}/{servers.ACCOUNT}",
    )
    with pytest.raises(FetchError, match=r"No credentials for Azure.*az login"):
        open_cache().get(urls[0])
    expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
    keys = {"account_key": servers.ACCOUNT_KEY, "expiry": expiry}
    sas = generate_container_sas(servers.ACCOUNT, az.name, permission="r", **keys)
    setenv(AZURE_STORAGE_SAS_TOKEN=f"?{sas}")
    assert open_cache().get(urls[0]) == b"a"
    with pytest.raises(FetchError, match="may not list") as caught:
        list_urls(az.root, cache=open_cache())
    assert "sig=" not in str(caught.value)
    setenv(AZURE_STORAGE_KEY="hush hush")
    with pytest.raises(FetchError, match="not base64"):
        open_cache().get(urls[1])
    setenv(AZURE_STORAGE_KEY=servers.ACCOUNT_KEY)
    assert open_cache().get(urls[1]) == b"b"
    az.api.set_container_access_policy({}, public_access="blob")
    setenv(AZURE_NO_SIGN_REQUEST="YES")
    assert open_cache().get(urls[2]) == b"c"


def test_an_archived_blob(az, open_cache):
    url = az.put("a", b"data")
    az.api.get_blob_client("a").set_standard_blob_tier("Archive")
    with pytest.raises(FetchError, match=r"archived \(BlobArchived\)"):
        open_cache().get(url)


def test_an_azure_identitys_token_is_renewed(origins, setenv, tmp_path, open_cache):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    blobs, identity = origins(tls=context), origins()

    def issue(seen):
        token = {"access_token": f"t{len(identity.log)}", "resource": "https://storage.azure.com"}
        return as_json({**token, "expires_on": int(time.time()) + 3600, "token_type": "Bearer"})

    identity.always["*"] = issue
    blobs.add("/container/a", b"data", s3_error(401, "InvalidAuthenticationInfo"))
    setenv(
        AZURE_TOKEN_CREDENTIALS="ManagedIdentityCredential",
        IDENTITY_ENDPOINT=f"{identity.base}/token",
        IDENTITY_HEADER="test",
        AZURE_STORAGE_SERVICE_ENDPOINT=blobs.base,
    )
    cache = open_cache(http=HttpOptions(verify=tmp_path / "ca.pem"))
    assert cache.get("az://container/a") == b"data"
    assert [seen.headers["authorization"] for seen in blobs.log] == ["Bearer t1", "Bearer t2"]


def test_the_hubs_token_stays_with_the_hub(hf, open_cache):
    assert open_cache().get(hf.put("a", b"data")) == b"data"
    assert ["authorization" in seen.headers for seen in hf.api.origin.log] == [True, True]
    assert ["authorization" in seen.headers for seen in hf.api.cdn.log] == [False]


def test_a_saved_hub_login_is_used(hf, setenv, tmp_path, directory):
    setenv(HF_TOKEN=None)
    code = """
        import pathlib, sys
        from aiocache import SyncCache
        with SyncCache(sys.argv[1]) as cache:
            print(*cache.get_many([sys.argv[2]], return_exceptions=True))
        pathlib.Path(sys.argv[3]).write_text("hf_test\\n")
        with SyncCache(sys.argv[1]) as cache:
            print(cache.get(sys.argv[2]))
    """
    (tmp_path / "hf").mkdir()
    out = run_python(code, directory, hf.put("a", b"data"), tmp_path / "hf/token").splitlines()
    assert "No credentials for Hugging Face" in out[0] and out[1] == "b'data'"


def test_hub_revisions(hf, open_cache):
    hf.put("a@1", b"main")
    names = "v1", "refs/pr/7", "refs/convert/parquet", "feature/x"
    hf.api.revisions |= {name: {"a@1": name.encode()} for name in names}
    cache, start = open_cache(), "hf://datasets/owner/name"
    assert cache.get(f"{start}/a@1") == b"main" and cache.contains(f"{start}@main/a@1")
    for name in names:
        (url,) = list_urls(f"{start}@{name.replace('e/x', 'e%2Fx')}", cache=cache)
        assert cache.get(url) == name.encode()
    with pytest.raises(NotFoundError, match="no such revision"):
        cache.get(f"{start}@v2/a@1")


def test_hub_refusals(hf, open_cache, quick_retries):
    url, scripts = hf.put("a", b"data"), hf.api.origin.scripts
    scripts["/datasets/owner/name/resolve/main/a"] = [
        Reply(403, {"X-Error-Code": "GatedRepo"}),
        Reply(429, {"RateLimit": '"resolvers";r=0;t=900'}),
        Reply(429, {"RateLimit": '"resolvers";r=0;t=0'}),
    ]
    cache = open_cache()
    with pytest.raises(FetchError, match=r"gated.*Accept its terms"):
        cache.get(url)
    with pytest.raises(FetchError, match="wait 900 s"):
        cache.get(url)
    assert cache.get(url) == b"data"


def test_azures_404_for_a_stranger_is_no_missing_object(origin, setenv, open_cache):
    origin.add("/container/a", b"data")
    setenv(AZURE_STORAGE_SERVICE_ENDPOINT=origin.base)
    cache = open_cache(revalidate_after=0)
    cache.get("az://container/a")
    origin.always["*"] = s3_error(404, "ResourceNotFound")
    with pytest.raises(FetchError, match="No credentials for Azure"):
        cache.get("az://container/a")
    assert open_cache(offline=True).get("az://container/a") == b"data"
