"""sweep.json and race.json: every run of a sweep or a race, so that the missing ones can be named."""

from typing import Any

from pydantic import BaseModel

from bnrepro.runs.record import DataRecord, JsonFile
from bnrepro.settings.race import RaceSettings

MANIFEST = "sweep.json"
SUMMARY = "summary.csv"
RACE = "race.json"


class PlannedRun(BaseModel):
    name: str
    settings: dict[str, Any]
    fingerprint: str


class Manifest(JsonFile):
    """The same bytes from every shard, so it holds no path, time or machine."""

    name: str
    command: str
    numerics_version: int
    varying: list[str]
    data: list[DataRecord]
    runs: list[PlannedRun]


class RaceEntry(BaseModel):
    entrant: str
    run: str  # its folder, inside the race's
    hopeless: bool = False


class RaceRecord(JsonFile):
    """What the race has decided so far. The target and the winners are written before any final run starts."""

    data: DataRecord
    settings: RaceSettings
    trials: list[RaceEntry] = []
    target: float | None = None
    winners: list[RaceEntry] = []
    on_edge: dict[str, list[str]] = {}  # for each entrant, the ranges that the limit on trials left too narrow
    finals: list[RaceEntry] = []
    load: list[str] = []  # how the final runs were started, which their seconds depend on
