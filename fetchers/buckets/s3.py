"""`s3://bucket/key`: Amazon S3, and servers that speak its API."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from typing import Any, ClassVar
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from aiocache.fetchers import urls
from aiocache.fetchers.base import Refused
from aiocache.fetchers.buckets import base
from aiocache.fetchers.buckets.aws_config import AwsConfig
from aiocache.fetchers.buckets.base import Address, Fault, Found, Page, is_true, setting
from aiocache.fetchers.buckets.sigv4 import AwsKeys
from aiocache.fetchers.options import check_headers

_REGION = re.compile(r"[A-Za-z0-9_-]{1,64}")
#: With a dot in it, a name would not match the certificate.
_HOST_LABEL = re.compile(r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")
_AT_AN_ADDRESS = re.compile(r"https?://(\[|[\d.]+(:|/|$))")
_NAMED_REGION = r"([a-z]{2,4}(?:-[a-z]+)+-\d+)"
#: How a refusal's text names the bucket's region. Where it names none, that is us-east-1.
_REGION_IN_TEXT = re.compile(
    rf"<Message>\s*The (?:{_NAMED_REGION}|unspecified) location constraint"
    rf"|[>.]s3(?:[.-](?:dualstack\.)?{_NAMED_REGION})?\.amazonaws\.com(?:\.cn)?</Endpoint>"
)
#: By how its regions start: each partition, which has buckets of its own, and its domain.
_PARTITIONS = (
    ("cn-", "aws-cn", "amazonaws.com.cn"),
    ("us-gov-", "aws-us-gov", "amazonaws.com"),
    ("eusc-", "aws-eusc", "amazonaws.eu"),
    ("us-iso-", "aws-iso", "c2s.ic.gov"),
    ("us-isob-", "aws-iso-b", "sc2s.sgov.gov"),
    ("eu-isoe-", "aws-iso-e", "cloud.adc-e.uk"),
    ("us-isof-", "aws-iso-f", "csp.hci.ic.gov"),
    ("", "aws", "amazonaws.com"),
)
#: botocore tells only whether credentials last for a given time.
_LIFETIMES = (1800, 900, 600, 300, 120, 60, 30, 10, 5, 2, 1)
_STALE = "ExpiredToken InvalidAccessKeyId InvalidToken InvalidTokenId SignatureDoesNotMatch"
_THROTTLED = "SlowDown Throttling ThrottlingException RequestLimitExceeded RequestThrottled"


class S3(base.Service):
    name, extra, tenant = "S3", "s3", ""
    login = "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    permission = (
        "s3:GetObject, and s3:ListBucket to list or to tell that a key is missing. Some buckets"
        " also take kms:Decrypt, or AWS_REQUEST_PAYER=requester"
    )
    faults: ClassVar[Mapping[str, Fault]] = {
        **dict.fromkeys([*_STALE.split(), "TokenRefreshRequired"], Fault.STALE),
        **dict.fromkeys(_THROTTLED.split(), Fault.THROTTLED),
        "KMS.ThrottlingException": Fault.THROTTLED,
        **dict.fromkeys(["PermanentRedirect", "IllegalLocationConstraintException"], Fault.REGION),
        "InvalidObjectState": Fault.ARCHIVED,
        "NoSuchBucket": Fault.NO_BUCKET,
        "RequestTimeTooSkewed": Fault.CLOCK,
        "RequestTimeout": Fault.TIMEOUT,
    }

    def _configure(self) -> None:
        config = AwsConfig()
        self._region = config.region().replace("aws-global", "") or "us-east-1"
        if not _REGION.fullmatch(self._region):
            raise ValueError("The AWS region is not a name such as us-east-1. Set AWS_REGION")
        _, self.endpoint, self._domain = next(
            each for each in _PARTITIONS if self._region.startswith(each[0])
        )
        self._is_aws = not (endpoint := config.endpoint())
        if endpoint:
            self.endpoint = base.endpoint_from(endpoint, "AWS_ENDPOINT_URL or endpoint_url")
        #: Tells one set of credentials from another on a server that is not Amazon's.
        self.tenant = "" if self._is_aws else config.identity()
        style = config.of_s3("addressing_style")
        wanted = style == "virtual" or (self._is_aws and style != "path")
        self._virtual = wanted and not _AT_AN_ADDRESS.match(self.endpoint)
        dual = config.of_s3("use_dualstack_endpoint") or config.get("use_dualstack_endpoint")
        fips = config.get("use_fips_endpoint")
        self._label = "s3" + "-fips" * is_true(fips) + ".dualstack" * is_true(dual)
        self._pays = setting("AWS_REQUEST_PAYER").lower() == "requester"
        self._homes: dict[str, Address] = {}

    def host(self, url: str) -> str:
        return urls.split(url)[0] if self._is_aws else urls.origin(self.endpoint)

    def _home(self, bucket: str, region: str) -> Address:
        if self._is_aws and bucket.endswith(("--x-s3", ".mrap")):
            raise Refused(
                "Directory buckets and multi-region access points are not supported. Use a"
                " presigned URL"
            )
        url = f"https://{self._label}.{region}.{self._domain}" if self._is_aws else self.endpoint
        if self._virtual and _HOST_LABEL.fullmatch(bucket):
            url = url.replace("://", f"://{bucket}.", 1)
        else:
            url = f"{url}/{base.quoted(bucket)}"
        home = self._homes[bucket] = Address(url, region)
        return home

    def locate(self, bucket: str, key: str) -> Address:
        url, region = self._homes.get(bucket) or self._home(bucket, self._region)
        return Address(f"{url}/{base.quoted(key)}", region)

    def locate_page(self, bucket: str, prefix: str, deep: bool, token: str) -> Address:
        url, region = self.locate(bucket, "")
        asked = {"list-type": "2", "encoding-type": "url", "continuation-token": token}
        asked |= {"prefix": prefix, "delimiter": "" if deep else "/"}
        return Address(f"{url}?{base.query(asked)}", region)

    def read_page(self, body: bytes, headers: Mapping[str, str]) -> Page:
        top = ElementTree.fromstring(body)
        token = top.findtext("{*}NextContinuationToken", "")
        more = top.findtext("{*}IsTruncated") == "true"
        if not top.tag.endswith("ListBucketResult") or (more and not token):
            raise ValueError
        decode = unquote_plus if top.findtext("{*}EncodingType") == "url" else str
        items = top.findall("{*}Contents")
        # A tag with its name space is found many times faster than one with {*}.
        space = items[0].tag.removesuffix("Contents") if items else ""
        keys = [decode(item.findtext(f"{space}Key", "")) for item in items]
        etags = [item.findtext(f"{space}ETag", "") for item in items]
        folders = [decode(each.text or "") for each in top.iterfind("{*}CommonPrefixes/{*}Prefix")]
        return Page(keys, folders, token if more else "", etags)

    def find_credentials(self, afresh: bool) -> Found:
        if is_true(setting("AWS_NO_SIGN_REQUEST")):
            return Found(None)
        if (source := self._kept(afresh)) is None:
            source = self._library("botocore.session").Session().get_credentials()
        # Those that cannot refresh themselves are read anew, as their file may be rewritten.
        refreshes = hasattr(source, "refresh_needed")
        self._keep(source if refreshes else None)
        if source is None:
            return Found(None)
        frozen = source.get_frozen_credentials()
        check_headers({"Authorization": frozen.access_key + (frozen.token or "")})
        keys = AwsKeys(frozen.access_key, frozen.secret_key, frozen.token)
        if not refreshes:
            return Found(keys)
        return Found(keys, next((s for s in _LIFETIMES if not source.refresh_needed(s)), 0))

    def sign(self, address: Address, headers: dict[str, str], secret: Any) -> str:
        if secret is not None:
            if self._pays:
                headers["X-Amz-Request-Payer"] = "requester"
            secret.sign(address.url, address.region, headers, time.time())
        return address.url

    def error_code(self, headers: Mapping[str, str], body: str) -> str:
        return base.element("Code", body)

    def moved(self, bucket: str, used: Address, headers: Mapping[str, str], body: str) -> bool:
        region = headers.get("x-amz-bucket-region") or base.element("Region", body)
        if not region and (said := _REGION_IN_TEXT.search(body)):
            region = said[1] or said[2] or "us-east-1"
        if region == used.region or not _REGION.fullmatch(region):
            return False
        self._home(bucket, region)
        return True
