"""Cloud Storage and the Hugging Face Hub on loopback, after their API documents. Pages are short,
so that every listing takes several."""

import json
import re
from hashlib import sha1, sha256
from urllib.parse import parse_qs, unquote, urlencode

from xxhash import xxh3_64_hexdigest

from tests.origin import Reply

PAGE = 3


def as_json(value, status=200, headers=()):
    return Reply(status, dict(headers), json.dumps(value).encode())


def s3_error(status, code, more="", headers=()):
    body = f"<?xml version='1.0'?><Error><Code>{code}</Code>{more}</Error>"
    return Reply(status, dict(headers), body.encode())


def _ids(name, data):
    """In LFS, git has only a pointer."""
    if name.endswith(".txt"):
        return {"oid": sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()}
    oid = sha256(data).hexdigest()
    return {"oid": sha1(oid.encode()).hexdigest(), "lfs": {"oid": oid}}


def _content(seen, data, tag=None):
    """With no Accept-Ranges until a range is asked for."""
    tag = tag or xxh3_64_hexdigest(data)
    if seen.headers.get("if-none-match") == tag:
        return Reply(304, {"ETag": tag})
    return Reply(body=data, headers={"ETag": tag}, etag=False, ranges="range" in seen.headers)


def _parts(seen):
    path, _, query = seen.path.partition("?")
    return path, {name: values[0] for name, values in parse_qs(query).items()}


def _level(keys, prefix, deep):
    """Keys, and folders with their slash."""
    rests = [key[len(prefix) :] for key in keys if key.startswith(prefix)]
    return sorted({prefix + (r if deep else "".join(r.partition("/")[:2])) for r in rests})


class FakeGcs:
    def __init__(self, origin):
        self.origin, self.objects = origin, {}
        #: The tokens that it accepts, or None for a public bucket.
        self.tokens = None
        origin.always["*"] = self.answer

    def answer(self, seen):
        path, query = _parts(seen)
        token = seen.headers.get("authorization", "").removeprefix("Bearer ")
        if self.tokens is not None and token not in self.tokens:
            return self.error(401, "authError" if token else "required")
        bucket, name = re.fullmatch(r"(?:/download)?/storage/v1/b/(.+?)/o/?([^/]*)", path).groups()
        if bucket != "bucket":
            return self.error(404, "notFound", "The specified bucket does not exist.")
        if not name:
            return self._page(query)
        assert query["alt"] == "media"
        data = self.objects.get(unquote(name))
        return self.error(404, "notFound") if data is None else _content(seen, data)

    def error(self, status, reason, message="No."):
        errors = [{"domain": "global", "reason": reason, "message": message}]
        return as_json({"error": {"code": status, "message": message, "errors": errors}}, status)

    def _page(self, query):
        deep, start = "delimiter" not in query, int(query.get("pageToken", "+=0")[2:])
        names = _level(self.objects, query.get("prefix", ""), deep)
        page = {"kind": "storage#objects"}
        for name in names[start : start + PAGE]:
            if name.endswith("/") and not deep:
                page.setdefault("prefixes", []).append(name)
            else:
                item = {"name": name, "etag": xxh3_64_hexdigest(self.objects[name])}
                fields = re.search(r"items\((.*?)\)", query["fields"])[1].split(",")
                page.setdefault("items", []).append({key: item[key] for key in fields})
        if start + PAGE < len(names):
            page["nextPageToken"] = f"+={start + PAGE}"
        return as_json(page)


class FakeHub:
    """A file takes a redirect within the Hub, and then a signed one to `cdn`, whose ETags are its
    own. Files that end in .txt are kept in git and served at once, and the rest in LFS."""

    def __init__(self, origin, cdn):
        self.origin, self.cdn, self.objects = origin, cdn, {}
        self.revisions = {"main": self.objects}
        self.token = "hf_test"
        #: What links are signed with. Changing it makes them all expire.
        self.signature = "first-signature"
        origin.always["*"], cdn.always["*"] = self.answer, self._from_cdn

    def answer(self, seen):
        path, query = _parts(seen)
        if "authorization" not in seen.headers and self.token:
            return Reply(401, {"X-Error-Code": "RepoNotFound"})
        if self.token and seen.headers["authorization"] != f"Bearer {self.token}":
            return Reply(401)
        if path.startswith("/api/resolve-cache/"):
            link = f"{path.removeprefix('/api/resolve-cache')}?Signature={self.signature}"
            return Reply(302, {"Location": self.cdn.base + link})
        routes = r"/(?:api/datasets/owner/name/(tree)|datasets/owner/name/resolve)/([^/]+)/?(.*)"
        if not (found := re.fullmatch(routes, path)):
            return Reply(404, {"X-Error-Code": "RepoNotFound"})
        if (files := self.revisions.get(unquote(found[2]))) is None:
            return Reply(404, {"X-Error-Code": "RevisionNotFound"})
        if found[1]:
            return self._tree(files, unquote(found[3]), path, query)
        if unquote(found[3]) not in files:
            return Reply(404, {"X-Error-Code": "EntryNotFound"})
        ids = _ids(unquote(found[3]), data := files[unquote(found[3])])
        if "lfs" not in ids:
            return _content(seen, data, f'"{ids["oid"]}"')
        linked = {"X-Linked-ETag": f'"{ids["lfs"]["oid"]}"'}
        return Reply(307, {"Location": f"/api/resolve-cache/{found[2]}/{found[3]}", **linked})

    def resolves(self):
        return sum("/resolve/" in seen.path for seen in self.origin.log)

    def _from_cdn(self, seen):
        path, query = _parts(seen)
        if query.get("Signature") != self.signature:
            return Reply(403)
        _, revision, name = map(unquote, path.split("/", 2))
        return _content(seen, self.revisions[revision][name])

    def _tree(self, files, folder, path, query):
        names = _level(files, folder and f"{folder}/", query["recursive"] == "true")
        if not names:
            return Reply(404, {"X-Error-Code": "EntryNotFound"})
        start, headers = int(query.get("cursor", 0)), {}
        if start + PAGE < len(names):
            more = urlencode({**query, "cursor": start + PAGE})
            headers["Link"] = f'<{self.origin.base}{path}?{more}>; rel="next"'
        kinds = {True: "directory", False: "file"}
        items = [{"type": kinds[name.endswith("/")], "path": name.rstrip("/")} for name in names]
        for item in items:
            item |= _ids(item["path"], files.get(item["path"], b""))
        return as_json(items[start : start + PAGE], headers=headers)
