"""Run copies of a model over a sample, in any mode, and score what they give."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from bnrepro.batchnorm.survey import Survey
from bnrepro.introspection.batches import Forward, run_on_batch, uncompiled
from bnrepro.introspection.copies import copy_of
from bnrepro.introspection.devices import on_device_of
from bnrepro.introspection.exceptions import BadArgument
from bnrepro.introspection.modes import WithoutDropout
from bnrepro.measures.measure import Measure, digest, explained, variance_among_examples
from bnrepro.measures.scores import Scores
from bnrepro.progress import Progress, ProgressCallback
from bnrepro.torch_state import devices_of, seed_generators

_ONE_VALUE = "Expected more than 1"  # how torch's norms refuse a batch that has no variance


class Runner:
    """Runs copies of one model, which is in eval()."""

    def __init__(self, model: nn.Module, forward: Forward | None, progress: ProgressCallback) -> None:
        self.model = model
        self.forward = forward
        self._progress = progress
        self._passes = itertools.count(1)
        self._devices = devices_of(model)

    def showing_progress(self, items: Sequence[Any], doing: str) -> Iterator[Any]:
        """Yield the items of one pass."""
        label = f"diagnose, pass {next(self._passes)}"
        for done, item in enumerate(items):
            self._progress(Progress(label, done, len(items), doing))
            yield item

    def seed(self, seed: int) -> None:
        """Seed whatever the model may draw from. With one seed for each batch, all passes get the same luck."""
        for device in self._devices or {torch.device("cpu")}:
            seed_generators(seed, device)

    def dealt_anew(self, survey: Survey) -> list[Any]:
        """Return the survey's examples in shuffled batches, or none if the model cannot run on those.

        A detector's batch, which is a list of pictures, only looks as if it could be dealt.
        """
        batches = survey.sample.batches()
        try:
            list(self.outputs(enumerate(batches[:1])))
        except Exception:  # a user's code can raise anything
            return []
        return batches

    def outputs(
        self,
        numbered_batches: Iterable[tuple[int, Any]],
        training: Collection[str] | None = None,
        model: nn.Module | None = None,
    ) -> Iterator[tuple[int, Any, Any]]:
        """Yield each batch's number, output and self. A batch too small for training mode is left out.

        Args:
            numbered_batches: The batches, each after its number.
            training: The modules to put into training mode, with torch's dropout off. Without it, this is plain eval().
            model: In place of the runner's own.
        """
        working = copy_of(self.model if model is None else model)
        mode = nullcontext() if training is None else WithoutDropout(working, training)
        for number, batch in numbered_batches:
            self.seed(number)
            try:
                with torch.no_grad(), uncompiled(working), mode:
                    output = run_on_batch(working, batch, self.forward)
            except (BadArgument, ValueError) as error:
                if training and (_ONE_VALUE in str(error) or "at least two values" in str(error)):
                    continue
                raise
            yield number, output, on_device_of(working, batch)


class Testbed:
    """A sample of batches, and a way to score a model on it."""

    def __init__(self, runner: Runner, batches: Sequence[Any], measure: Measure) -> None:
        self.runner = runner
        self.batches = batches
        self.measure = measure

    def score(
        self,
        doing: str,
        training: Collection[str] | None = None,
        model: nn.Module | None = None,
        only: Sequence[int] | None = None,
    ) -> Scores:
        """Score the model on all the batches, or on those with the numbers `only`. The rest is as in `outputs`."""
        numbers = range(len(self.batches)) if only is None else only
        numbered = self.runner.showing_progress([(number, self.batches[number]) for number in numbers], doing)
        scores = Scores()
        for number, output, batch in self.runner.outputs(numbered, training, model):
            scores.by_batch[number] = self._scorer(number)(output, batch)
        return scores

    def _scorer(self, number: int) -> Callable[[Any, Any], Any]:
        return self.measure.score


class AgreementTestbed(Testbed):
    """For batches without targets. A score is the share of the variance of training mode's outputs that is matched."""

    def __init__(self, runner: Runner, batches: Sequence[Any], training: Collection[str]) -> None:
        super().__init__(runner, batches, Measure("agreement with training mode", score=lambda output, batch: []))
        numbered = runner.showing_progress(list(enumerate(batches)), "training mode")
        self._wanted: dict[int, Tensor] = {}
        for number, output, _ in runner.outputs(numbered, training):
            values = digest(output)
            if values is not None:
                self._wanted[number] = values
        self._variance = variance_among_examples(list(self._wanted.values())) if self._wanted else 1.0

    def _scorer(self, number: int) -> Callable[[Any, Any], Any]:
        wanted = self._wanted.get(number)

        def score(output: Any, _batch: Any) -> Any:
            values = digest(output)
            if wanted is None or values is None or values.shape != wanted.shape:
                return []
            return explained(values, wanted, self._variance)

        return score
