import contextlib
import os
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from aiocache.fetchers import registry
from tests.aiocache.cli.conftest import command  # noqa: F401
from tests.buckets import servers
from tests.buckets.fakes import FakeGcs, FakeHub


@pytest.fixture
def setenv(monkeypatch):
    """None unsets."""

    def apply(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
            if value is None:
                monkeypatch.delenv(name)

    return apply


@pytest.fixture(autouse=True)
def _no_scheme_outlasts_a_test():
    yield
    registry.registered.clear()


@contextlib.contextmanager
def _server(start, tmp_path_factory):
    try:
        with start(tmp_path_factory.mktemp(start.__name__)) as url:
            yield url
    except servers.NotInstalled as missing:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(missing))


@pytest.fixture(scope="package")
def minio(tmp_path_factory):
    with _server(servers.minio, tmp_path_factory) as url:
        yield url


@pytest.fixture(scope="package")
def azurite(tmp_path_factory):
    with _server(servers.azurite, tmp_path_factory) as url:
        yield url


class Store:
    """A new bucket, which the environment is set up to reach. `api` is what is behind it."""

    def __init__(self, root, put, api):
        self.root, self._put, self.api = root, put, api
        self.name = root.split("/")[2]

    def put(self, key, data):
        self._put(key, data)
        return self.root + key

    def fill(self, keys):
        """Each object holds its own key."""
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda key: self.put(key, key.encode()), keys))


@pytest.fixture
def s3(minio, setenv):
    import boto3

    setenv(**servers.s3_settings(minio))
    name, place = f"b{secrets.token_hex(4)}", {"LocationConstraint": servers.REGION}
    with contextlib.closing(boto3.Session().client("s3")) as api:
        api.create_bucket(Bucket=name, CreateBucketConfiguration=place)
        yield Store(f"s3://{name}/", lambda k, d: api.put_object(Bucket=name, Key=k, Body=d), api)


@pytest.fixture
def az(azurite, setenv):
    from azure.storage.blob import ContainerClient

    connection = (
        f"DefaultEndpointsProtocol=http;AccountName={servers.ACCOUNT};"
        f"AccountKey={servers.ACCOUNT_KEY};BlobEndpoint={azurite}/{servers.ACCOUNT};"
    )
    setenv(AZURE_STORAGE_CONNECTION_STRING=connection)
    name = f"c{secrets.token_hex(4)}"
    with ContainerClient.from_connection_string(connection, name) as api:
        api.create_container()
        yield Store(f"az://{name}/", lambda k, d: api.upload_blob(k, d, overwrite=True), api)


@pytest.fixture
def gs(origins, setenv):
    fake = FakeGcs(origins())
    setenv(STORAGE_EMULATOR_HOST=fake.origin.base)
    return Store("gs://bucket/", fake.objects.__setitem__, fake)


@pytest.fixture
def hf(origins, setenv):
    fake = FakeHub(origins(), origins())
    setenv(HF_ENDPOINT=fake.origin.base, HF_TOKEN=fake.token)
    return Store("hf://datasets/owner/name/", fake.objects.__setitem__, fake)


@pytest.fixture(params=["s3", "gs", "az", "hf"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def scripted_s3(origin, setenv):
    """An origin as the S3 endpoint, for replies that a real server does not give on demand."""
    setenv(**servers.s3_settings(origin.base))
    return origin
