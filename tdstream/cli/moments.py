"""Times on the command line."""

import re
import time
from datetime import datetime
from typing import Any

import click

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _seconds(value: Any) -> float:
    text = str(value).strip()
    if age := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", text):
        return max(0.0, time.time() - float(age[1]) * _UNITS[age[2]])
    if re.fullmatch(r"0|\d{9,}(\.\d*)?", text):  # 20270102 is a date
        return float(text)
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        expected = "a time such as 2027-01-02T14:30, Unix seconds, or an age such as 90s, 10m, 3h or 2d"
        raise click.BadParameter(f"expected {expected}, got {text!r:.60}") from None


MOMENT = click.types.convert_type(_seconds)  # it gives Unix seconds
MOMENT.name = "when"
