"""Tells apart the API server's ways of saying no, and puts them in the engine's terms."""

from cache.errors import ApiError
from controller.engine.writes import Failure, FailureKind
from controller.state.refusals import normalize_message, quota_lack

_ADMISSION = ("admission webhook", "failed calling webhook", "ValidatingAdmissionPolicy")
# How Go reports a webhook that did not answer in time.
_LATE = ("deadline exceeded", "request canceled", "i/o timeout")
_TRY_AGAIN = (401, 408, 409, 429)


def by_admission(error: ApiError) -> bool:
    """Webhooks and admission policies choose their own codes, and default to 400 and 422."""
    return any(words in error.message for words in _ADMISSION)


def is_rejection(error: ApiError) -> bool:
    """Whether the API server finds the object itself wrong."""
    return error.status in (400, 422) and not by_admission(error)


def is_refusal(error: ApiError) -> bool:
    """Whether it is a considered no, which people should see, and not a passing fault."""
    return by_admission(error) or (400 <= error.status < 500 and error.status not in _TRY_AGAIN)


def failure_from(error: ApiError, name: str = "") -> Failure:
    """`name` is the object's. It is taken out of the message, as each attempt has another."""
    late = error.uncertain and any(words in error.message for words in _LATE)
    if late or error.status == 504 or error.reason == "Timeout":
        kind = FailureKind.TIMEOUT
    elif is_rejection(error):
        kind = FailureKind.INVALID
    else:
        kind = FailureKind.DENIED if is_refusal(error) else FailureKind.TRANSIENT
    message = normalize_message(error.message, name) if name else error.message
    return Failure(
        kind,
        message,
        error.uncertain,
        outdated=error.status in (404, 409) and not by_admission(error),
        retry_after=error.retry_after,
        by_admission=by_admission(error),
        lacks_permission=error.lacks_permission,
        quota=quota_lack(message),
    )
