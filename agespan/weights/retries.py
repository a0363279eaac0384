"""Retry HTTP requests that fail transiently."""

import logging
import time
from collections.abc import Callable

from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

log = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS = (1, 2, 4)

_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)


def retry_request[Result](send_request: Callable[[], Result]) -> Result:
    """Retry `send_request` after a timeout, a connection error or a transient HTTP status."""
    return _call_with_retries(send_request, _is_transient_request_error)


def retry_transfer[Result](transfer_file: Callable[[], Result]) -> Result:
    """Retry `transfer_file` after a transient HTTP status. huggingface_hub itself resumes after connection errors."""
    return _call_with_retries(transfer_file, _has_transient_status)


def _is_transient_request_error(error: Exception) -> bool:
    return isinstance(error, httpx.TransportError) or _has_transient_status(error)


def _has_transient_status(error: Exception) -> bool:
    return isinstance(error, HfHubHTTPError) and error.response.status_code in _TRANSIENT_STATUS_CODES


def _call_with_retries[Result](operation: Callable[[], Result], is_transient: Callable[[Exception], bool]) -> Result:
    """Return `operation()`. Retry it after each of `RETRY_DELAYS_SECONDS` while its error satisfies `is_transient`."""
    for delay_seconds in RETRY_DELAYS_SECONDS:
        try:
            return operation()
        except Exception as error:
            if not is_transient(error):
                raise
            log.warning("Request failed (%s). Retrying in %g s.", str(error).partition("\n")[0], delay_seconds)
            time.sleep(delay_seconds)
    return operation()
