"""The settings for reading a file and for splitting its check-ins."""

from dataclasses import dataclass

from fastpoi.errors import InputError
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
    name_column: str | None = None  # of the POI
    offset_column: str | None = None
    category_column: str | None = None
    category_id_column: str | None = None
    parent_category_column: str | None = None
    split_column: str | None = None  # these two are read under protocol `given`
    trajectory_column: str | None = None


@dataclass(frozen=True, kw_only=True)
class SplitSettings(Settings):
    """Which check-ins are kept, and which are held out. Each filter runs once, those on POIs first."""

    protocol: str = setting("last", choices=("last", "trajectory", "time", "given"))
    targets: str | None = setting(None, choices=("all", "last"))  # of each trajectory; by default the protocol's
    history: str = setting("all", choices=("all", "training", "trajectory"))  # what a target's prediction may read
    validation_from: str | None = None  # dates, for `time` and `trajectory`; by default the shares below
    test_from: str | None = None
    validation_share: float = setting(0.1, 0, 0.9)
    test_share: float = setting(0.1, 0, 0.9)
    trajectory_gap_hours: float = 24.0  # a longer gap starts a trajectory
    trajectory_min_length: int = 3  # this and the next are the filters of protocol `trajectory`
    trajectory_min_checkins: int = 10  # of a POI, and then of a user
    min_user_checkins: int = 0
    min_poi_checkins: int = 0
    min_user_pois: int = 0  # distinct ones
    min_poi_users: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.targets is None:
            object.__setattr__(self, "targets", "all" if self.protocol in ("time", "given") else "last")
        if (self.validation_from or self.test_from) and self.protocol not in ("time", "trajectory"):
            raise InputError(f"protocol {self.protocol} does not split by date; add --protocol time")
        if self.validation_share + self.test_share >= 1:
            raise InputError("validation_share and test_share leave nothing to train on; lower them")


@dataclass(frozen=True, kw_only=True)
class DataSettings(SplitSettings, ReadOptions):
    """All that decides a split's rows."""
