"""sweep.json: every run of a sweep, so that the missing ones can be named."""

from typing import Any

from pydantic import BaseModel

from bnrepro.runs.record import DataRecord, JsonFile

MANIFEST = "sweep.json"
SUMMARY = "summary.csv"
RACE = "race.json"
TRIALS, FINALS = "trials", "finals"  # the folders of a race's runs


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
