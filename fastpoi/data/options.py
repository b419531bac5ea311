"""What a user can say about a file that the file does not say itself."""

from dataclasses import dataclass

from fastpoi.errors import InputError

CHOICES = {
    "date_order": ("dmy", "mdy", "ymd"),
    "time_unit": ("s", "ms", "spreadsheet"),
    "clock": ("utc", "local"),
}


@dataclass(frozen=True)
class ReadOptions:
    """Every field is optional. A column is given by its name, or by its number from 1 in a file with no header."""

    timezone: str | None = None  # America/New_York, or a fixed offset such as -04:00
    date_order: str | None = None  # of dates such as 01/02/2024
    time_unit: str | None = None  # of times that are plain numbers
    clock: str | None = None  # what a stamp with no offset of its own shows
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

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if value is not None and value not in choices:
                raise InputError(f"{name} is {value!r}; choose one of {', '.join(choices)}")
