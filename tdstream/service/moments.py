"""Times as callers give them, and as messages show them."""

from datetime import UTC, datetime
from numbers import Real

from tdstream.errors import InputError

Moment = datetime | float
LATEST_SECONDS = 10**11  # the year 5138; a larger number is most likely in milliseconds


def seconds_of(moment: Moment, name: str) -> float:
    """Unix seconds. A datetime with no zone is in local time, as Python has it."""
    if hasattr(moment, "to_pydatetime"):  # pandas would take one with no zone for UTC
        moment = moment.to_pydatetime()
    seconds = moment.timestamp() if isinstance(moment, datetime) else moment
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 <= float(seconds) < LATEST_SECONDS:
        raise InputError(f"{name}: expected a datetime or Unix seconds, got {moment!r:.60}")
    return float(seconds)


def spelled(seconds: float) -> str:
    """In ISO 8601, which the command line takes."""
    moment = datetime.fromtimestamp(round(seconds, 3), UTC)
    return moment.isoformat(timespec="milliseconds" if moment.microsecond else "seconds").replace("+00:00", "Z")
