"""The tuned race, in which Inception gets the same care with and without BN. Here are its entrants and settings."""

from pydantic import Field

from bnrepro.settings import Checked

ENTRANTS = {"no-bn": "Without BN", "bn": "With BN", "bn-sigmoid": "With BN and sigmoids"}
# On Imagenette, the winner with BN runs once more, with its betas starting at 1.
BETA_CONTROL = "bn-beta-1"
FINALISTS = ENTRANTS | {BETA_CONTROL: "With BN, beta from 1"}


def title_in_a_sentence(entrant: str) -> str:
    """Return an entrant's title with a small first letter, such as "with BN"."""
    title = ENTRANTS[entrant]
    return title[0].lower() + title[1:]


class RaceSettings(Checked):
    """The flags of `bnrepro race` that decide what it trains."""

    target: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="The accuracy to reach, as a fraction. "
        "Default: 0.722 on Imagenette, and otherwise a point under the best trial without BN.",
    )
    steps: int = Field(default=20_000, gt=0, le=10**9, description="The budget of every trial and final run.")
    trials: int = Field(
        default=8, gt=0, le=100, description="Trials for each entrant. Widening a range adds up to half as many again."
    )
    seeds: int = Field(default=5, gt=0, le=100, description="Final runs of each winner.")
    warmup: int = Field(default=300, ge=0, le=10**9, description="Every rate rises linearly over the first N steps.")
    width: float = Field(default=0.25, gt=0, le=4, description="Channels, as a fraction of the paper's.")
    image_size: int = Field(default=64, ge=16, le=512, description="The side of the network's input, in pixels.")
    batch_size: int = Field(default=32, ge=2, le=4096, description="Examples a step.")

    @property
    def most_trials(self) -> int:
        """The limit on an entrant's trials, with those that widen a range."""
        return self.trials + self.trials // 2

    @property
    def trial_eval_every(self) -> int:
        """The steps between a trial's evaluations."""
        return max(1, self.steps // 40)

    @property
    def review_step(self) -> int:
        """Where a hopeless trial stops: the last evaluation within a quarter of the budget."""
        quarter = self.steps // 4
        evaluations = max(1, quarter // self.trial_eval_every)
        return evaluations * self.trial_eval_every
