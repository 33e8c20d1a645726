"""Tells apart the API server's ways of saying no to a create."""

from cache.errors import ApiError
from controller.planning.revisions import REFUSED, steady_words

_ADMISSION = ("admission webhook", "failed calling webhook", "ValidatingAdmissionPolicy")
_TRY_AGAIN = (401, 408, 409, 429)


def by_admission(error: ApiError) -> bool:
    """Webhooks and admission policies choose their own codes, and default to 400 and 422."""
    return any(words in error.message for words in _ADMISSION)


def is_rejection(error: ApiError) -> bool:
    """The Pod itself is wrong, so trying again cannot help."""
    return error.status in (400, 422) and not by_admission(error)


def is_refusal(error: ApiError) -> bool:
    """A considered no, which people should see, as opposed to a passing fault."""
    return by_admission(error) or (400 <= error.status < 500 and error.status not in _TRY_AGAIN)


def refusal_text(error: ApiError, name: str) -> str:
    return REFUSED + steady_words(error.message, name)
