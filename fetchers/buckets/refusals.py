"""What to tell the user when a service refuses. No I/O."""

from __future__ import annotations

from aiocache.fetchers.buckets.base import Fault, Service
from aiocache.fetchers.http import retry


def explain(
    service: Service, fault: Fault | None, status: int, code: str, signed: bool, lists: bool
) -> str:
    """Of the reply only `code` is repeated: the rest may quote a token or a signature."""
    name, unit, said = service.name, service.unit, f" ({code})" if code else ""
    asks = status == 401 and fault is not Fault.LINK
    if not signed and (fault in (Fault.STALE, Fault.DENIED, Fault.GATED) or asks):
        return (
            f"No credentials for {name} were found, and it refused access without them{said}."
            f" {service.login}"
        )
    match fault:
        case Fault.STALE:
            return f"{name} rejects the credentials as wrong or expired{said}. {service.login}"
        case Fault.DENIED:
            what = "list this prefix" if lists else "read this object"
            return f"These credentials may not {what}{said}. It takes {service.permission}"
        case Fault.ARCHIVED:
            return f"The object is archived{said}. Restore it, and try again when that is done"
        case Fault.NO_BUCKET:
            return (
                f"There is no such {unit}, or it is hidden from these credentials. Check its name"
                f" and the endpoint ({service.endpoint})"
            )
        case Fault.NO_REVISION:
            return "The repository has no such revision. Check the branch, tag or commit after @"
        case Fault.GATED:
            return "The repository is gated. Accept its terms on its page, as the token's owner"
        case Fault.CLOCK:
            return f"This machine's clock is too far from that of {name}{said}. Set it right"
        case Fault.REGION:
            return f"The bucket is in another region{said}. Set AWS_REGION to it"
        case Fault.UNPAID:
            return "This is a Requester Pays bucket. Set GS_USER_PROJECT to the project that pays"
        case Fault.ALLOWANCE:
            return f"The account has used up its download allowance{said}. Wait, or have it raised"
        case Fault.LINK:
            return (
                f"{name} redirected to another host, which refused the request. Check whether a"
                " proxy or firewall blocks it, or try later"
            )
    if status == 404:
        return retry.advice(status)
    return f"{name} refused the request{said}. Check the URL and the endpoint ({service.endpoint})"
