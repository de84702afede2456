"""MinIO and Azurite on loopback. Both check signatures. `.ci/servers` installs them."""

import base64
import contextlib
import os
import shutil
import socket
import subprocess
import urllib.request
from pathlib import Path

from tests.support import ROOT, until

ACCESS_KEY, SECRET_KEY, REGION = "test-access", "test-secret", "eu-west-1"
ACCOUNT, ACCOUNT_KEY = "testaccount", base64.b64encode(b"test-account-key").decode()
_FOLDERS = [ROOT / ".servers/minio/bin", ROOT / ".servers/azurite/node_modules/.bin"]
_VENDORS = ("AWS_", "AZURE_", "GOOGLE_", "GCE_", "GS_", "HF_", "HUGGING_", "IDENTITY_", "MSI_")


class NotInstalled(Exception):
    pass


def is_vendors(name):
    return name.startswith(_VENDORS) or name == "STORAGE_EMULATOR_HOST"


def sealed(home):
    """Settings under which no vendor's library finds the user's credentials, or looks for a
    metadata server, or reports usage."""
    return {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": f"{home}/aws-config",
        "AWS_SHARED_CREDENTIALS_FILE": f"{home}/aws-credentials",
        "BOTO_CONFIG": f"{home}/boto",
        "NO_GCE_CHECK": "true",
        "CLOUDSDK_CONFIG": f"{home}/gcloud",
        "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
        "HF_HOME": f"{home}/hf",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    }


def _answers(url):
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5).close()
    except urllib.error.HTTPError as error:
        return error.code < 500
    except OSError:
        return False
    return True


@contextlib.contextmanager
def _running(name, arguments, settings, home, ready):
    """Yields the server's URL."""
    program = shutil.which(name, path=os.pathsep.join([*map(str, _FOLDERS), os.environ["PATH"]]))
    if program is None:
        raise NotInstalled(f"{name} is not installed. Run .ci/servers.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    Path(home).mkdir(parents=True, exist_ok=True)
    line = [program, *(str(each).format(port=port) for each in arguments)]
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), **settings}
    log, url = Path(home, "server.log"), f"http://127.0.0.1:{port}"
    with log.open("wb") as output:
        process = subprocess.Popen(line, env=environment, cwd=home, stdout=output, stderr=output)
    try:
        until(lambda: process.poll() is not None or _answers(url + ready), timeout=90)
        assert process.poll() is None, log.read_text()
        yield url
    finally:
        process.kill()
        process.wait()


def minio(home):
    settings = {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_SITE_REGION": REGION,
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
        # It would otherwise allow as many requests as it finds memory for, and refuse the rest.
        "MINIO_API_REQUESTS_MAX": "4096",
    }
    arguments = ["server", "--quiet", "--address", "127.0.0.1:{port}", Path(home, "data")]
    return _running("minio", arguments, settings, home, "/minio/health/cluster")


def azurite(home):
    arguments = ["--disableTelemetry", "--silent", "--inMemoryPersistence", "--skipApiVersionCheck"]
    arguments += ["--blobHost", "127.0.0.1", "--blobPort", "{port}"]
    settings = {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}
    return _running("azurite-blob", arguments, settings, home, "/")


def s3_settings(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": REGION,
    }
