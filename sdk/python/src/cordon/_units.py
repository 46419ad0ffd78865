"""Sizes and durations as people write them. The notation is that of supctl and of spec files."""

import math
import re
from datetime import UTC, datetime, timedelta
from fractions import Fraction

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

Time = float | str | timedelta
"""A number of seconds, a text such as "90s" or "1h30m", or a timedelta."""

_MAX = 2**63 - 1
_NUMBER = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_SIZE = re.compile(_NUMBER + r"\s*(?:([kmgt])(b|ib?)?|b)?")
_DURATION_PART = re.compile(_NUMBER + "(ns|us|µs|ms|s|m|h)")
_NANOS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}


def parse_size(text: str) -> int:
    """Reads a number of bytes. KB and its like are powers of 1000; KiB, Ki and K are powers of 1024."""
    found = _SIZE.fullmatch(text.strip().lower())
    if not found or (not found[2] and "." in found[1]):
        raise ValueError(f"want a size such as 512MiB, 512MB or 1.5GiB, not {text!r}")
    number, prefix, suffix = found.groups()
    unit: int = (1000 if suffix == "b" else 1024) ** ("kmgt".index(prefix) + 1 if prefix else 0)
    # Rounded up, since 0 would mean no limit.
    size = math.ceil(Fraction(number) * unit)
    if size > _MAX:
        raise ValueError(f"the size {text!r} is too large")
    return size


def parse_duration(time: Time) -> Duration:
    """Reads a length of time that is not negative."""
    if isinstance(time, str):
        compact = time.replace(" ", "")
        nanos = sum(math.ceil(Fraction(number) * _NANOS[unit]) for number, unit in _DURATION_PART.findall(compact))
        if compact != "0" and (not compact or _DURATION_PART.sub("", compact) or nanos > _MAX):
            raise ValueError(f"want a duration with a unit, such as 30s, 10m or 1h30m, not {time!r}")
    else:
        seconds = time.total_seconds() if isinstance(time, timedelta) else time
        if not 0 <= seconds < math.inf:
            raise ValueError(f"want a number of seconds above 0, not {seconds}")
        nanos = max(1, round(seconds * 1e9)) if seconds else 0
    duration = Duration()
    duration.FromNanoseconds(nanos)
    return duration


def parse_time(time: datetime | timedelta | str) -> Timestamp:
    """Reads a datetime, a time in RFC 3339, or a duration from now."""
    if isinstance(time, str) and re.match("[0-9]{4}-", time):
        time = datetime.fromisoformat(time)
    if not isinstance(time, datetime):
        time = datetime.now(UTC) + parse_duration(time).ToTimedelta()
    # Protobuf would take a local time for one in UTC.
    if time.utcoffset() is None:
        raise ValueError(f"want a time with its zone, not {time}")
    timestamp = Timestamp()
    timestamp.FromDatetime(time)
    return timestamp


def limit(time: Time | None) -> Duration | None:
    """Reads a time limit, of which None means that there is none."""
    if time is None:
        return None
    duration = parse_duration(time)
    # To the API, zero means no limit.
    if not duration.ToNanoseconds():
        raise ValueError(f"want a time above 0, not {time!r}")
    return duration
