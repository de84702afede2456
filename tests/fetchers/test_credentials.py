"""Headers, the auth hook, proxies and certificates."""

import asyncio
import base64
import functools
import ssl
import threading
import time

import pytest
import trustme

from aiocache import FetchError, HttpOptions
from aiocache._core.schedule import congestion
from tests.origin import Reply, content
from tests.support import MB, run_python


class Tokens:
    """An authority that honours only its newest token, and a hook that caches one."""

    def __init__(self):
        self.valid, self.held, self.issued = None, None, 0

    def hook(self, url, refresh):
        if refresh or self.held is None:
            self.issued += 1
            threading.Event().wait(0.02)  # Room for a stampede.
            self.valid = self.held = f"Bearer {self.issued}"
        return {"Authorization": self.held}

    async def async_hook(self, url, refresh):
        return await asyncio.to_thread(self.hook, url, refresh)

    def check(self, seen):
        return Reply() if seen.headers.get("authorization") == self.valid else Reply(401)


def test_credentials_stay_behind_on_a_redirect_to_another_origin(origins, open_cache):
    home, away = origins(), origins()
    headers = {home.base: {"X-Api-Key": "k", "Cookie": "c"}, f"{away.base}/": {"X-Away": "1"}}
    cache = open_cache(http=HttpOptions(headers=headers, auth=lambda *_: {"X-Token": "t"}))
    home.add("/a", b"", Reply(302, {"Location": "/b"}))
    home.add("/b", b"", Reply(302, {"Location": away.add("/c", b"data"), "Set-Cookie": "s=1"}))
    assert cache.get(f"http://me:p%40ss@127.0.0.1:{home.port}/a") == b"data"
    private = {"x-api-key", "cookie", "x-token", "authorization"}
    assert all(private <= set(seen.headers) and "x-away" not in seen.headers for seen in home.log)
    assert home.log[1].headers["authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert set(away.log[0].headers) & {*private, "x-away"} == {"x-away"}


@pytest.mark.parametrize("kind", ["hook", "async_hook"])
def test_many_requests_share_one_token_and_one_refresh(origin, open_cache, kind):
    tokens = Tokens()
    cache = open_cache(http=HttpOptions(auth=getattr(tokens, kind)))
    origin.always["*"] = tokens.check
    for round_, prefix in enumerate(["/first", "/after-expiry", "/again"], 1):
        objects = origin.add_many(60, 10, prefix)
        assert cache.get_many(objects) == list(objects.values())
        assert tokens.issued == round_
        tokens.valid = "expired"


def test_each_host_has_its_own_token_refreshed(origins, open_cache):
    hosts = {origins(): Tokens(), origins(): Tokens()}
    together = threading.Barrier(2)
    for origin, tokens in hosts.items():
        tokens.held, origin.always["*"] = "old", tokens.check

    def hook(url, refresh):
        return next(t for o, t in hosts.items() if url == f"{o.base}/a").hook(url, refresh)

    urls = [origin.add("/a", b"data", Reply(401, wait=together)) for origin in hosts]
    assert open_cache(http=HttpOptions(auth=hook)).get_many(urls) == [b"data"] * 2


def test_a_token_that_expires_within_a_download_is_renewed(origin, open_cache, quick_retries):
    tokens = Tokens()

    def expire(_):
        tokens.valid = "expired"
        return Reply(cut=MB // 2)

    origin.always["*"] = tokens.check
    url = origin.add("/a", content(MB), expire)
    assert open_cache(http=HttpOptions(auth=tokens.hook)).get(url) == content(MB)
    assert [seen.status for seen in origin.log] == [200, 401, 206]


def test_a_token_is_asked_for_after_the_wait_for_a_turn(origin, open_cache):
    origin.always["*"] = Reply(body=b"")
    options = HttpOptions(concurrency=1, auth=lambda *_: {"X-Turn": str(len(origin.log))})
    open_cache(http=options).get_many(f"{origin.base}/{n}" for n in range(5))
    assert [seen.headers["x-turn"] for seen in origin.log] == list("01234")


@pytest.mark.parametrize(("changing", "requests"), [(True, 2), (False, 1)])
def test_a_refusal_that_no_token_mends_is_an_error(origin, open_cache, changing, requests):
    origin.always["*"] = Reply(403)
    hook = Tokens().hook if changing else lambda *_: {"Authorization": "same"}
    with pytest.raises(FetchError, match=r"credentials.*status 403"):
        open_cache(http=HttpOptions(auth=hook)).get(origin.base + "/a")
    assert len(origin.log) == requests


@pytest.mark.parametrize("result", ["Bearer x", {"A": "1\r\nB: 2"}, {"Range": "x"}, {"A": 1}])
def test_bad_headers_are_refused(origin, open_cache, result):
    with pytest.raises(FetchError, match="auth= function gave bad headers"):
        open_cache(http=HttpOptions(auth=lambda *_: result)).get(origin.add("/a", b""))
    with pytest.raises(ValueError, match="eader"):
        HttpOptions(headers={origin.base: result})
    assert not origin.log


def test_hooks_survive_spawn(origin, directory, tmp_path):
    (script := tmp_path / "train.py").write_text(f"""
import multiprocessing, aiocache
async def auth(url, refresh): return {{"Authorization": str(refresh)}}
def key(url): return url.partition("?")[0]
def work(cache): print(cache.get_many("{origin.base}/a?" + n for n in "12"))
if __name__ == "__main__":
    cache = aiocache.SyncCache({str(directory)!r}, key=key, http=aiocache.HttpOptions(auth=auth))
    child = multiprocessing.get_context("spawn").Process(target=work, args=(cache,))
    child.start(); child.join()
""")
    origin.add("/a", b"data", Reply(401))
    run = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    assert run_python(run, script) == "[b'data', b'data']\n"
    assert [seen.headers["authorization"] for seen in origin.log] == ["False", "True"]


@functools.cache
def authority():
    return trustme.CA()


@pytest.fixture
def secure(origins):
    def make(name="127.0.0.1"):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority().issue_cert(name).configure_cert(context)
        return origins(tls=context)

    return make


@pytest.fixture
def ca_file(tmp_path):
    authority().cert_pem.write_to_path(path := tmp_path / "ca.pem")
    return path


def test_certificates_are_verified_by_default(secure, open_cache, ca_file):
    url = secure().add("/a", b"data")
    with pytest.raises(FetchError, match="private authority") as caught:
        open_cache().get(url)
    assert caught.value.attempts == 1
    with pytest.raises(FetchError, match="mismatch"):
        open_cache(http=HttpOptions(verify=ca_file)).get(secure("other.test").add("/a", b""))
    assert open_cache(http=HttpOptions(verify=False)).get(url) == b"data"


@pytest.mark.parametrize("how", ["verify", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_a_private_authority_is_honoured(secure, open_cache, ca_file, monkeypatch, how):
    if how != "verify":
        monkeypatch.setenv(how, str(ca_file))
    cache, origin = open_cache(http=HttpOptions(verify=how != "verify" or ca_file)), secure()
    assert cache.get(origin.add("/a", content(MB), Reply(cut=MB // 2))) == content(MB)
    assert cache.get(origin.add("/b", b"b")) + cache.get(origin.add("/c", b"c")) == b"bc"
    assert origin.connections == 3  # The one that was cut, aiohttp's for the rest, and one more.


@pytest.mark.parametrize(
    "change",
    [
        "aiofastnet.install_policy()",
        "truststore.inject_into_ssl()",
        "uvloop.install()",
    ],
)
def test_tls_works_and_verifies_under_libraries_that_replace_it(secure, directory, ca_file, change):
    pytest.importorskip(library := change.partition(".")[0])  # `make test-core` has none.
    code = f"""
        import asyncio, sys, warnings, {library}
        from aiocache import Cache, FetchError, HttpOptions
        warnings.simplefilter("ignore", DeprecationWarning)
        {change}

        async def get(verify):
            async with Cache(sys.argv[1], http=HttpOptions(verify=verify)) as cache:
                try:
                    return len(await cache.get(sys.argv[2]))
                except FetchError as error:
                    return "refused" if "private authority" in str(error) else error

        print(asyncio.run(get(True)), asyncio.run(get(sys.argv[3])))
    """
    url = secure().add("/a", content(MB))
    assert run_python(code, directory, url, ca_file) == f"refused {MB}\n"


def test_later_connections_resume_the_first_ones_session(secure, open_cache, ca_file):
    cache, origin = open_cache(http=HttpOptions(verify=ca_file)), secure()
    cache.get(origin.add("/first", b"a"))
    objects = origin.add_many(4, 10)
    origin.always["*"] = Reply(wait=threading.Barrier(4))
    assert cache.get_many(objects) == list(objects.values())
    assert sorted(link.session_reused for link in origin._server.sockets) == [False] + [True] * 3


def test_an_unreadable_authority_is_named(secure, open_cache, ca_file):
    ca_file.write_text("not a certificate")
    with pytest.raises(FetchError, match=r"ca\.pem"):
        open_cache(http=HttpOptions(verify=ca_file)).get(secure().add("/a", b""))


def test_https_goes_through_a_tunnel(origins, secure, open_cache, ca_file, monkeypatch):
    proxy, origin = origins(), secure()
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:pw@127.0.0.1:{proxy.port}")
    cache = open_cache(http=HttpOptions(verify=ca_file, headers={origin.base: {"X-Key": "k"}}))
    assert cache.get(origin.add("/a", b"a")) + cache.get(origin.add("/b", b"b")) == b"ab"
    assert cache.get(origins().add("/plain", b"c")) == b"c"
    [tunnel] = proxy.log
    assert tunnel.path == f"127.0.0.1:{origin.port}"
    assert tunnel.headers["proxy-authorization"] == "Basic bWU6cHc="
    assert "x-key" not in tunnel.headers
    assert not any("proxy-authorization" in seen.headers for seen in origin.log)


def test_http_goes_through_the_proxy(origins, open_cache, monkeypatch):
    proxy, origin = origins(), origins()
    monkeypatch.setenv("http_proxy", f"me:pw@127.0.0.1:{proxy.port}")
    proxy.always["*"], cache = Reply(body=b"relayed"), open_cache()
    assert cache.get(origin.base + "/a b") == cache.get(origin.base + "/c") == b"relayed"
    assert [seen.path for seen in proxy.log] == [origin.base + "/a%20b", origin.base + "/c"]
    assert {seen.headers["proxy-authorization"] for seen in proxy.log} == {"Basic bWU6cHc="}


@pytest.mark.parametrize("spared", ["127.0.0.1", "other.test, 127.0.0.0/8", "*"])
def test_no_proxy_is_honoured(origins, open_cache, monkeypatch, spared):
    proxy = origins()
    monkeypatch.setenv("HTTP_PROXY", proxy.base)
    monkeypatch.setenv("NO_PROXY", spared)
    assert open_cache().get(origins().add("/a", b"direct")) == b"direct"
    assert not proxy.log


@pytest.mark.parametrize(("scheme", "message"), [("http", "407"), ("socks5", "not an HTTP proxy")])
def test_a_proxy_that_cannot_be_used_is_named_without_its_password(
    origins, secure, open_cache, monkeypatch, scheme, message
):
    proxy, origin = origins(), secure()
    proxy.always[f"127.0.0.1:{origin.port}"] = Reply(407)
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://me:hunter2@127.0.0.1:{proxy.port}")
    with pytest.raises(FetchError, match=message) as caught:
        open_cache().get(origin.add("/a", b""))
    assert "hunter2" not in f"{caught.value} {caught.value.__cause__!r}"
    assert not origin.log


def test_tls_connections_that_share_a_buffer_keep_their_own_bytes(secure, open_cache, ca_file):
    origin, cache = secure(), open_cache(http=HttpOptions(verify=ca_file))
    objects = origin.add_many(16, 600_000)
    origin.always["*"] = Reply(wait=threading.Barrier(16), pace=(50_000, 0.001))
    assert cache.get_many(objects) == list(objects.values())
    again = origin.add_many(16, 600_000, "/again")  # Now on idle connections, by callbacks.
    assert cache.get_many(again) == list(again.values())
    assert origin.connections == 16


@pytest.mark.parametrize("is_busy", [True, False])
def test_hints_over_tls_widen_only_while_the_loop_has_time(
    secure, open_cache, ca_file, monkeypatch, is_busy
):
    monkeypatch.setattr(congestion, "_load", lambda: 2 * time.monotonic() * is_busy)
    monkeypatch.setattr(
        congestion.CongestionWindow, "_may_widen", lambda window, signs: signs.silent < 0.2
    )
    origin, cache = secure(), open_cache(http=HttpOptions(verify=ca_file))
    origin.always["*"] = Reply(delay=0.05)
    cache.hint(origin.add_many(2000, 10))
    origin.wait_for(lambda: len(origin.log) >= 600)
    assert (origin.connections <= 32) == is_busy


def test_connections_on_aiohttp_resume_a_session_too(origin, secure, open_cache, ca_file):
    cache, far = open_cache(http=HttpOptions(verify=ca_file)), secure()
    origin.always["*"] = lambda seen: Reply(302, {"Location": far.base + seen.path})
    far.always["*"] = Reply(body=b"a")
    cache.get(origin.base + "/first")
    far.always["*"] = Reply(body=b"a", wait=threading.Barrier(4))
    assert cache.get_many(f"{origin.base}/{n}" for n in range(4)) == [b"a"] * 4
    assert sorted(link.session_reused for link in far._server.sockets) == [False] + [True] * 3
