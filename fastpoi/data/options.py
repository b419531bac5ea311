"""The settings for reading a file and for splitting its check-ins."""

from dataclasses import dataclass

from fastpoi.settings import Settings, setting

DATE_ORDERS = ("dmy", "mdy", "ymd")


@dataclass(frozen=True)
class ReadOptions(Settings):
    """Every field is optional. A column is given by its name, or by its number from 1 in a file with no header."""

    timezone: str | None = None  # America/New_York, or a fixed offset such as -04:00
    date_order: str | None = setting(None, choices=DATE_ORDERS)  # of dates such as 01/02/2024
    time_unit: str | None = setting(None, choices=("s", "ms", "min", "spreadsheet"))  # of times that are plain numbers
    clock: str | None = setting(None, choices=("utc", "local"))  # what a stamp with no offset of its own shows
    encoding: str | None = None  # of text files, where it is not UTF-8
    user_column: str | None = None
    poi_column: str | None = None
    time_column: str | None = None
    date_column: str | None = None  # where the date and the time of day are apart
    latitude_column: str | None = None
    longitude_column: str | None = None
    offset_column: str | None = None
    category_column: str | None = None
    category_id_column: str | None = None
    parent_category_column: str | None = None


@dataclass(frozen=True, kw_only=True)
class SplitSettings(Settings):
    """Which check-ins are kept, and which are held out. Each filter runs once, those on POIs first."""

    protocol: str = setting("last", choices=("last", "trajectory"))
    min_user_checkins: int = 0
    min_poi_checkins: int = 0
    min_user_pois: int = 0  # distinct ones
    min_poi_users: int = 0
