"""Write every table of results in the README and docs from the reference's logs: python -m scripts.write_tables

A table stands between the lines `<!-- table: NAME -->` and `<!-- end -->`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd

from bnrepro.claims.answer import answer
from bnrepro.claims.catalogue import EXPERIMENTS, draw, verify
from bnrepro.claims.inception import asynchrony, ensemble, variants
from bnrepro.claims.inception.sweeps import INCEPTION_LOW_RATE, INCEPTION_LOW_RATE_X5
from bnrepro.claims.limits import batches, gradient_growth, recurrent, statistics
from bnrepro.claims.measures import has_activations, standalone_log, steps_needed
from bnrepro.claims.method import algebra, construction, depth, jacobian, rates, regularisation
from bnrepro.claims.mnist import speed_and_drift
from bnrepro.claims.mnist.fit import fits, gaps_to_paper, rms
from bnrepro.claims.mnist.tuning import fastest, most_accurate
from bnrepro.claims.report import without_hints
from bnrepro.claims.verdicts import Claim, Judgement
from bnrepro.claims.why import parts, rank, self_tuning, shift, smoothness
from bnrepro.models.mnist.settings import PRESETS
from bnrepro.paper import PAPERS_STEPS, papers_curve
from bnrepro.paper.departures import DEPARTURES
from bnrepro.plotting.drawing import table_to_show
from bnrepro.plotting.table import Table
from bnrepro.race import ENTRANTS
from bnrepro.race.results import tuned_races
from bnrepro.runs.curves import fair_target, final_accuracy, steps_to_target
from bnrepro.runs.discovery import find
from bnrepro.runs.drift import drift_of, median_drift, unit_drift
from bnrepro.runs.evidence import Evidence, paired
from bnrepro.runs.groups import Group
from bnrepro.runs.run import Run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_MARKED = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def markdown(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Write a Markdown table."""
    rule = "|---" * len(titles) + "|"
    return "\n".join([_markdown_row(titles), rule, *(_markdown_row(row) for row in rows)])


def _markdown_row(cells: Sequence[object]) -> str:
    escaped = [str(cell).replace("|", r"\|") for cell in cells]
    on_one_line = [" ".join(cell.split()) for cell in escaped]
    return f"| {' | '.join(on_one_line)} |"


def excerpt(table: object, keys: Sequence[str], rows: int | None = None) -> str:
    """Write the columns of a figure's table that have these keys, and only its first `rows` if that is given."""
    assert isinstance(table, Table)
    places = [place for place, column in enumerate(table.columns) if column.key in keys]
    cells = []
    for row in table.text_rows()[:rows]:
        cells.append([row[place] for place in places])
    return markdown([table.titles[place] for place in places], cells)


def printed(name: str) -> str:
    """Quote a file in results/ as a block of text."""
    return f"```text\n{(ROOT / 'results' / name).read_text(encoding='utf-8')}```"


def late_gain(run: Run) -> float:
    """Return the mean accuracy over the last eighth of training minus that over the eighth before, in points."""
    accuracy = run.metrics["accuracy"]
    end = run.last_step
    last_eighth = accuracy.loc[end * 7 // 8 + 1 :]
    eighth_before = accuracy.loc[end * 6 // 8 + 1 : end * 7 // 8]
    return 100 * float(last_eighth.mean() - eighth_before.mean())


def papers_relative_drift(variant: str) -> float:
    """Return the relative drift of the unit in the paper's Figure 1(b) or (c), from 1% of training on."""
    percentiles = papers_curve("fig1bc", variant).reset_index().assign(layer=0, unit=0)
    drift = drift_of(percentiles, PAPERS_STEPS / 100)
    return float(drift["relative"].iloc[0])


def rank_of_papers_unit(runs: Sequence[Run]) -> float:
    """Return the share of the runs' last hidden units that drift less than the unit that the paper drew."""
    ours = pd.concat([unit_drift(run).loc[run.facts["depth"], "relative"] for run in runs])
    theirs = papers_relative_drift(runs[0].settings.variant_name)
    return float((ours < theirs).mean())


class Tables:
    """Writes the docs' tables from the reference. `writers` lists them by name."""

    def __init__(self, reference: Path = ROOT / "results" / "reference") -> None:
        self.reference = reference
        self.found = find([reference])
        self.evidence = Evidence(self.found)

    @cached_property
    def judgements(self) -> list[Judgement]:
        return verify(self.found)

    def writers(self) -> dict[str, Callable[[], str]]:
        """Return the method that writes each table, by the name in its marker."""
        return {
            "answer": self.answer,
            "benchmarks": self.benchmarks,
            "compute": self.compute,
            "departures": self.departures,
            "exact-claims": self.exact_claims,
            "experiments": self.experiments,
            "fig3": self.fig3,
            "fit": self.fit,
            "inception-claims": self.inception_claims,
            "low-rate": self.low_rate,
            "match": self.match,
            "mnist-claims": self.mnist_claims,
            "other-claims": self.other_claims,
            "profile": self.profile,
            "race": self.race,
            "race-winners": self.race_winners,
            "settings": self.settings,
            "shift-claims": self.shift_claims,
            "staleness": self.staleness,
            "weight-norms": self.weight_norms,
            "why-claims": self.why_claims,
        }

    def filled_in(self, page: str) -> str:
        """Return the page's text with each marked table written anew."""

        def rewritten(marked: re.Match[str]) -> str:
            opening, name, closing = marked.groups()
            write = self.writers()[name]
            return f"{opening}{write()}\n{closing}"

        return _MARKED.sub(rewritten, page)

    def fig3(self) -> str:
        keys = (
            "model",
            "steps_to_target",
            "speed_up",
            "best_accuracy",
            "paper_steps_to_target",
            "paper_speed_up",
            "paper_best_accuracy",
        )
        return excerpt(draw("fig3", self.found), keys, rows=5)

    def low_rate(self) -> str:
        sweeps = (INCEPTION_LOW_RATE, INCEPTION_LOW_RATE_X5)
        found = find([self.reference / "runs" / sweep.name for sweep in sweeps])
        keys = ("model", "seeds", "steps_to_target", "speed_up", "speed_up_low", "speed_up_high", "best_accuracy")
        with without_hints():  # it lacks variants on purpose
            return excerpt(draw("fig3", found), keys)

    def staleness(self) -> str:
        keys = ("model", "staleness", "target", "inception_steps", "steps_to_target")
        speed_ups = ("speed_up", "speed_up_low", "speed_up_high")
        return excerpt(table_to_show(draw("staleness", self.found)), (*keys, *speed_ups))

    def race(self) -> str:
        keys = ("data", "entrant", "seeds", "target", "steps_to_target", "best_accuracy", "misses")
        speed_ups = ("speed_up", "speed_up_low", "speed_up_high")
        return excerpt(table_to_show(draw("race", self.found)), (*keys, *speed_ups))

    def race_winners(self) -> str:
        rows = []
        for race in tuned_races(self.found):
            for entrant, title in ENTRANTS.items():
                winner = race.winner(entrant)
                if not race.target or winner is None:
                    continue
                finals = race.finals[entrant].runs if entrant in race.finals else []
                rows.append(
                    [
                        race.record.data.name,
                        title,
                        f"{race.trials_at(race.target, entrant)} of {len(race.trials(entrant))}",
                        *(f"{winner.facts[key]:,g}" for key in ("lr", "decay_steps", "dropout")),
                        f"{steps_to_target(winner, race.target).steps:,.0f}",
                        f"{mean(map(late_gain, finals)):+.1f}" if finals else "",
                    ]
                )
        titles = ["Trials at target", "Winner's rate", "Decay", "Dropout", "Its steps as a trial", "Late gain"]
        return markdown(["Data", "Entrant", *titles], rows)

    def answer(self) -> str:
        count, *findings = answer(self.judgements)  # the README's heading is the first one's question
        paragraphs = [count.text, *(f"**{opening}** {text}" for opening, text in findings)]
        return "\n\n".join(paragraphs)

    def _claims_of(self, *topics: Sequence[Claim]) -> str:
        """Write a row for each of these topics' claims, and under it one for each control."""
        ids: set[str] = set()
        for claims in topics:
            ids.update(claim.id for claim in claims)
        rows = []
        for judgement in self.judgements:
            if judgement.claim.id not in ids:
                continue
            for reading in judgement.readings:
                name = f"`{judgement.claim.id}`" if reading is judgement.reading else ""
                verdict = f"**{reading.marked_verdict}**" if name else reading.marked_verdict
                rows.append([name, reading.test.measure, reading.measured, reading.needed, reading.count, verdict])
        return markdown(["Claim", "Measure, then its controls", "Measured [95%]", "Needs", "On", "Verdict"], rows)

    def exact_claims(self) -> str:
        return self._claims_of(algebra.CLAIMS)

    def mnist_claims(self) -> str:
        return self._claims_of(
            speed_and_drift.CLAIMS,
            depth.CLAIMS,
            construction.CLAIMS,
            jacobian.CLAIMS,
            rates.CLAIMS,
            regularisation.CLAIMS,
        )

    def shift_claims(self) -> str:
        return self._claims_of(shift.CLAIMS)

    def why_claims(self) -> str:
        return self._claims_of(parts.CLAIMS, self_tuning.CLAIMS, rank.CLAIMS, smoothness.CLAIMS)

    def inception_claims(self) -> str:
        return self._claims_of(variants.CLAIMS, ensemble.CLAIMS, asynchrony.CLAIMS)

    def other_claims(self) -> str:
        return self._claims_of(statistics.CLAIMS, recurrent.CLAIMS, batches.CLAIMS, gradient_growth.CLAIMS)

    def compute(self) -> str:
        hours = sum(run.record.timings.seconds for run in self.found.runs) / 3600
        return (
            f"The {len(self.found.runs):,} runs of the reference took {hours:.0f} hours in all, one CPU core each. "
            "That leaves out the experiments, and the trials that we did not keep."
        )

    def experiments(self) -> str:
        rows = [(f"`{name}`", experiment.purpose) for name, experiment in EXPERIMENTS.items()]
        return markdown(["Experiment", "Measures"], rows)

    def settings(self) -> str:
        def row(name: str, pair: list[Group]) -> list[object]:
            seeds, _notes = paired(pair)
            networks = list(zip(*seeds, strict=True))  # the runs without BN, and those with
            steps = np.exp(np.log(steps_needed(pair).values).mean(axis=0))
            return [
                name,
                " / ".join(dict.fromkeys(f"{group.facts['lr']:g}" for group in pair)),
                " / ".join(dict.fromkeys(f"{group.facts['init_std']:g}" for group in pair)),
                len(networks[0]),
                f"{fair_target(networks[0]):.1%}",
                " / ".join(f"{count:,.0f}" for count in steps),
                " / ".join(f"{mean(map(final_accuracy, runs)):.2%}" for runs in networks),
                " / ".join(
                    f"{mean(map(median_drift, runs)):.2f}" for runs in networks if all(map(has_activations, runs))
                ),
            ]

        pairs = {
            "`paper`, the default": self.evidence.mnist_pair(plain=False),
            "`plain`": self.evidence.mnist_pair(),
            "`plain`, with smaller weights": self.evidence.mnist_pair(init_std=0.01),
            "`plain`, with a higher rate": self.evidence.mnist_pair(lr=0.5),
            "Tuned for speed, in 10,000 steps": fastest(self.evidence),
            "Tuned for accuracy": most_accurate(self.evidence),
        }
        titles = [
            "Settings",
            "Rate",
            "Initial scale",
            "Seeds",
            "Target",
            "Steps to it",
            "Final accuracy",
            "Relative drift",
        ]
        return markdown(titles, [row(name, pair) for name, pair in pairs.items()])

    def fit(self) -> str:
        best_first = fits(self.found)
        cells = {}
        for fit in best_first:
            distances = f"{fit.rms_without_bn:.2f} / {fit.rms_with_bn:.2f}"
            cells[fit.lr, fit.init_std] = f"**{distances}**" if fit is best_first[0] else distances
        scales = sorted({fit.init_std for fit in best_first})
        rows = []
        for rate in sorted({fit.lr for fit in best_first}):
            rows.append([f"Rate {rate:g}", *(cells[rate, scale] for scale in scales)])
        return markdown(["Initial scale", *map(str, scales)], rows)

    def match(self) -> str:
        rows = []
        for name in ("paper", "plain"):
            for group in self.evidence.mnist_pair(**PRESETS[name]):
                gaps = gaps_to_paper(group.runs)
                drift = f"{mean(map(median_drift, group.runs)):.2f} / {papers_relative_drift(group.variant):.2f}"
                figures = [f"{rms(gaps):.2f}", f"{gaps[-1]:+.2f}", drift, f"{rank_of_papers_unit(group.runs):.0%}"]
                rows.append([f"`{name}`", group.title, len(group.runs), *figures])
        titles = [
            "RMS distance",
            "Ours minus the paper's at 44,100",
            "Relative drift: our median / the paper's unit",
            "Our units below the paper's",
        ]
        return markdown(["Preset", "Network", "Seeds", *titles], rows)

    def weight_norms(self) -> str:
        norms = np.log(standalone_log(self.found, "weight-norms"))
        names = {
            "bn": "ReLU",
            "bn-warm-up": "ReLU and a warm-up",
            "bn-beta-1": "ReLU, beta from 1",
            "bn-sigmoid": "Sigmoids",
        }
        rows = []
        for network, name in names.items():
            by_step = norms.xs(network).groupby("step").mean()
            grown = np.exp(by_step - by_step.iloc[0])
            cells = [grown["stem"].iloc[1], grown["stem"].iloc[-1], grown["5b"].iloc[-1]]
            rows.append([name, *(f"{cell:.2f}x" for cell in cells)])
        steps = by_step.index
        titles = [f"First layers, step {steps[1]}", f"First layers, step {steps[-1]}", f"Last module, step {steps[-1]}"]
        return markdown(["BN with", *titles], rows)

    def departures(self) -> str:
        sections = []
        for topic, items in DEPARTURES.items():
            bullets = "\n".join(f"- {item}" for item in items)
            sections.append(f"### {topic}\n\n{bullets}")
        return "\n\n".join(sections)

    def benchmarks(self) -> str:
        return printed("benchmarks.txt")

    def profile(self) -> str:
        return printed("profile.txt")


if __name__ == "__main__":
    tables = Tables()
    for path in PAGES:
        path.write_text(tables.filled_in(path.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
