"""Converts dates, which a Vector holds in UTC, to local time, and names their timezones."""

from datetime import timezone, tzinfo
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula.coding.vectors import Vector
from cmcformula.numerics.linalg import Floats


def to_local_times(dates: Vector) -> pd.DatetimeIndex:
    """Convert `dates` to timestamps in their timezone, rounded to milliseconds."""
    times = pd.to_datetime(np.round(dates.values * 86400e3), unit="ms")
    if not dates.has_timezone:
        return times
    if dates.timezone is None:
        raise CmcError(
            "the times have several timezones or UTC offsets; choose one with "
            "pandas.to_datetime(values, utc=True).dt.tz_convert(<timezone>)"
        )
    return times.tz_localize("UTC").tz_convert(dates.timezone)


def compute_local_days(dates: Vector) -> Floats:
    """Compute the days since 1970-01-01 00:00 in the timezone of `dates`."""
    if not dates.has_timezone:
        return dates.values
    local_times = to_local_times(dates).tz_localize(None).to_numpy()
    return (local_times - np.datetime64(0, "s")) / np.timedelta64(1, "D")


def format_timezone(zone: tzinfo) -> str:
    """Return the IANA name of `zone`, or a fixed offset such as "UTC+02:00"."""
    if (offset := zone.utcoffset(None)) is not None:
        return str(timezone(offset))
    # dateutil identifies a timezone only by the path of its file.
    name = str(getattr(zone, "_filename", zone)).rpartition("zoneinfo/")[2]
    try:
        return ZoneInfo(name).key
    except KeyError, ValueError:
        raise CmcError(
            f"the timezone {zone} has no IANA name to save; convert the column, as with "
            ".dt.tz_convert('Europe/Paris'), and refit"
        ) from None


def parse_timezone(name: str) -> tzinfo:
    """Invert `format_timezone`."""
    try:
        return pd.DatetimeTZDtype(tz=name).tz if name.startswith("UTC") else ZoneInfo(name)
    except KeyError, ValueError, TypeError, OSError:
        raise CmcError(
            f"the timezone {name!r} is unknown; install or upgrade the tzdata package"
        ) from None
