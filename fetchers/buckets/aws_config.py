"""The AWS settings that say where buckets are, read by the rules of the AWS SDKs.

botocore reads them too, but every key depends on them, and a warm cache should neither need
botocore nor wait for its import.
"""

from __future__ import annotations

import configparser
import os
import shlex

from aiocache.fetchers.buckets.base import is_true, setting


class AwsConfig:
    def __init__(self) -> None:
        name = setting("AWS_DEFAULT_PROFILE", "AWS_PROFILE") or "default"
        self._sections = _read(setting("AWS_CONFIG_FILE") or "~/.aws/config")
        shared = _read(setting("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials")
        plain = self._sections.get(("default",), {}) if name == "default" else {}
        own = self._sections.get(("profile", name), {})
        self._profile = {**plain, **own, **shared.get(_words(name), {})}

    def get(self, name: str) -> str:
        return setting(f"AWS_{name.upper()}") or self._profile.get(name, "")

    def identity(self) -> str:
        """The access key's id, or else the settings that lead to one."""
        key = setting("AWS_ACCESS_KEY_ID") or self._profile.get("aws_access_key_id")
        names = "role_arn", "credential_process", "sso_account_id", "web_identity_token_file"
        return key or " ".join(filter(None, map(self.get, names)))

    def of_s3(self, name: str) -> str:
        return _nested(self._profile.get("s3", "")).get(name, "")

    def region(self) -> str:
        return setting("AWS_REGION", "AWS_DEFAULT_REGION") or self._profile.get("region", "")

    def endpoint(self) -> str:
        if is_true(self.get("ignore_configured_endpoint_urls")):
            return ""
        services = self._sections.get(("services", self._profile.get("services", "")), {})
        return (
            setting("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
            or _nested(services.get("s3", "")).get("endpoint_url")
            or self._profile.get("endpoint_url", "")
        )


def _read(path: str) -> dict[tuple[str, ...], dict[str, str]]:
    path = os.path.expanduser(os.path.expandvars(path))
    if not os.path.isfile(path):
        return {}
    parser = configparser.RawConfigParser()
    try:
        parser.read(path, encoding="utf-8-sig")
    except (configparser.Error, UnicodeError):  # Their text quotes the line, which may be a secret.
        raise ValueError(f"{path} is not a valid AWS configuration file. Correct it") from None
    return {_words(title): dict(parser[title]) for title in parser.sections()}


def _words(title: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(title))
    except ValueError:
        return (title,)


def _nested(block: str) -> dict[str, str]:
    pairs = (line.partition("=") for line in block.splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}
