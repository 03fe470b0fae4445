"""Train everything, and only then replace the reference. Stop it at any time: the same command resumes."""

import argparse
import logging
import shutil
import sys
from pathlib import Path

from bnrepro import paper
from bnrepro.claims.experiments import run_experiment
from bnrepro.claims.inception.variants import WEIGHT_NORMS
from bnrepro.claims.mnist.speed_and_drift import LEARNING_RATE_HOLDOUT
from bnrepro.claims.mnist.tuning import ACCURACY_TRIALS
from bnrepro.claims.report import write_report
from bnrepro.claims.suites import Suite
from bnrepro.errors import BnreproError, RunFailed
from bnrepro.race import RaceSettings
from bnrepro.race.protocol import race
from bnrepro.runs.discovery import find
from bnrepro.terminal import MessageHandler, progress_display
from scripts.choose_stale_rates import choose_rates
from scripts.keep_reference import keep


def replace_reference(runs: Path, reference: Path) -> None:
    """Make a new reference from the runs. It is made whole beside the old one, and two renames then swap them."""
    new = reference.with_name(f".{reference.name}.new")
    old = reference.with_name(f".{reference.name}.old")
    shutil.rmtree(new, ignore_errors=True)
    keep(runs, new / "runs")
    write_report(find([new]), runs.parent / "report.html", figures=new / "figures")
    if reference.exists():
        shutil.rmtree(old, ignore_errors=True)
        reference.rename(old)
    new.rename(reference)
    shutil.rmtree(old, ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="Imagenette; without it, that is downloaded")
    parser.add_argument("--tiny", type=Path, required=True, help="Tiny-ImageNet, for the second race")
    parser.add_argument("--rehearse", type=int, metavar="STEPS", help="one seed of so many steps, in results/rehearsal")
    given = parser.parse_args()
    work = Path("results/rehearsal" if given.rehearse else "results/next")
    shortened = {"steps": given.rehearse, "trials": 1, "seeds": 1} if given.rehearse else {}
    with progress_display() as progress:
        suite = Suite("all", work, data=given.data, rehearse=given.rehearse)
        suite.needs = [*suite.needs, ACCURACY_TRIALS, LEARNING_RATE_HOLDOUT]  # which chose settings, and no claim reads
        failures = suite.reproduce(progress).failures
        if failures:
            raise RunFailed(f"{len(failures)} runs failed, so the reference stays. The same command tries them again.")
        if not given.rehearse:  # the trials have one length
            choose_rates(work / "runs" / "stale-trials", given.data, progress)
        run_experiment(WEIGHT_NORMS, [work / "runs"], data=given.data, progress=progress, rehearse=given.rehearse)
        for name, data, target in (
            ("imagenette", given.data, paper.TARGET_ACCURACY),
            ("tiny-imagenet", given.tiny, None),
        ):
            settings = RaceSettings.parse({"target": target, **shortened})
            race(settings, data, work / "runs" / f"race-{name}", progress=progress)
    replace_reference(work / "runs", work / "reference" if given.rehearse else Path("results/reference"))


if __name__ == "__main__":
    logging.basicConfig(handlers=[MessageHandler()])
    logging.getLogger("bnrepro").setLevel(logging.INFO)
    try:
        main()
    except BnreproError as error:
        sys.exit(str(error))
