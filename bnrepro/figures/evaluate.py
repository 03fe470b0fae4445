"""Top-1 and top-5 accuracy of a run, or of an ensemble, with one crop or many (section 4.2.3)."""

import itertools
import logging
import warnings
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from bnrepro.batchnorm import BatchNormWarning, fold_batch_norm, with_population_statistics
from bnrepro.data.photos.augment import normalized, upload
from bnrepro.data.photos.image_set import ImageSet
from bnrepro.data.randomness import Purpose, generator
from bnrepro.errors import BadInput
from bnrepro.models.inception.backend import Backend, choose_backend
from bnrepro.models.inception.dataset import decoding_workers, open_images
from bnrepro.models.inception.feed import Feed, stream_crops
from bnrepro.models.inception.layers import layout_for
from bnrepro.models.inception.network import Inception, build_network, move_to_device
from bnrepro.models.inception.settings import EvaluationSettings, InceptionSettings
from bnrepro.models.inception.torch_engine import TorchInceptionEngine
from bnrepro.models.inception.trainer import NETWORK_PREFIX, rank_of_label
from bnrepro.models.trainer import DataRecord, State
from bnrepro.progress import Progress, ProgressCallback, no_progress
from bnrepro.runs.execution import AUTOMATIC, Execution
from bnrepro.runs.folder import RunFolder
from bnrepro.runs.measurements import Finding, pack_outcomes, save_findings
from bnrepro.runs.placing import RunsDirectory
from bnrepro.runs.record import Member, ResultRecord, RunRecord
from bnrepro.settings import is_other_norm

log = logging.getLogger(__name__)

POPULATION_BATCHES = 100
_CROPS_AT_A_TIME = 64
_DEFAULT_PROTOCOL = EvaluationSettings()


class _TrainedInception(NamedTuple):
    """A run to evaluate, with the step and the weights of its checkpoint."""

    folder: Path
    record: RunRecord
    settings: InceptionSettings
    step: int
    state: State


def evaluate(
    runs: Sequence[Path],
    protocol: EvaluationSettings = _DEFAULT_PROTOCOL,
    data: Path | None = None,
    out: Path | None = None,
    execution: Execution = AUTOMATIC,
    progress: ProgressCallback = no_progress,
) -> dict[str, Any]:
    """Evaluate each run, and their ensemble if there are several. Return the ensemble's result, or the one run's.

    Each run's result is saved in its own folder, and an ensemble's in `out`.
    """
    members = [_open_run(folder) for folder in runs]
    if out and len(members) == 1:
        log.warning("--out does not apply to one run, whose result goes into its own folder.")
    images, data_record = _open_data(members, data, execution)
    # One fixed shuffle for every run, so that results with the same --limit are on the same images.
    shuffled = generator(Purpose.SAMPLE, 0).permutation(len(images.validation))
    sample = np.sort(shuffled[: protocol.limit])
    labels = torch.tensor(images.validation.labels[sample])
    condition = f"crops={protocol.crops} stats={protocol.stats} images={len(sample)}"

    summed = torch.zeros(len(sample), len(images.classes))
    for member in members:
        backend = _backend_for(member, execution)
        with backend.applied():
            probabilities = _predict(member, images, sample, protocol, backend, progress)
        findings = _score(probabilities, labels, member.step, condition)
        folder = _save(member.folder, findings)
        summed += probabilities

    if len(members) > 1:
        record = _ensemble_record(members, data_record)
        findings = _score(summed / len(members), labels, 0, condition)
        if not out:
            beside_first_member = RunsDirectory(members[0].folder.resolve().parent)
            out = beside_first_member.ensemble_folder(record)
        folder = _save(out, findings, record)

    accuracies = {finding.quantity: finding.value for finding in findings}
    presets = dict.fromkeys(member.settings.preset for member in members)
    return {
        **accuracies,
        "images": len(sample),
        "crops": protocol.crops,
        "stats": protocol.stats,
        "models": len(members),
        "data": data_record.name,
        "preset": "+".join(presets),
        "saved_in": str(folder) if folder else None,
    }


def _backend_for(member: _TrainedInception, execution: Execution) -> Backend:
    """Return a torch backend. Unless a precision is asked for, it takes bf16 only if the run was trained in that."""
    precision = execution.precision
    if precision == "auto" and member.record.execution.get("precision") != "bf16":
        precision = "fp32"
    on_torch = execution.model_copy(update={"engine": "torch", "precision": precision})
    return choose_backend(on_torch, member.settings)


def _ensemble_record(members: list[_TrainedInception], data: DataRecord) -> ResultRecord:
    """Return the ensemble's result.json, which is the same in whatever order the members were given."""
    listed = [
        Member(name=member.folder.resolve().name, steps_done=member.step, settings=member.settings.model_dump())
        for member in members
    ]
    listed.sort(key=lambda member: member.model_dump_json())
    return ResultRecord(experiment="ensemble", data=data, members=listed)


def _open_run(folder: Path) -> _TrainedInception:
    record, step, state = RunFolder(folder).read_trained()
    if not isinstance(record.settings, InceptionSettings):
        raise BadInput(f"{folder} is a {record.command} run. evaluate takes runs of imagenet-variant.")
    record.settings.refuse_edited_layer()
    return _TrainedInception(folder, record, record.settings, step, state)


def _open_data(
    members: list[_TrainedInception], data: Path | None, execution: Execution
) -> tuple[ImageSet, DataRecord]:
    """Open the images that all members were trained on. Raises BadInput if they cannot be evaluated together."""
    if len({(member.settings, member.step) for member in members}) < len(members):
        raise BadInput("The same run is given twice. An ensemble needs different members.")
    if len({member.settings.holdout for member in members}) > 1:
        raise BadInput("These runs differ in --holdout, so share no images to evaluate on. Choose runs that agree.")
    first = members[0]
    if data is None:
        trained_on = first.record.data.path
        if not trained_on or not Path(trained_on).exists():
            raise BadInput(f"The images of {first.folder} are no longer at {trained_on}. Give --data.")
        data = Path(trained_on)
    images, record = open_images(data, first.settings, decoding_workers(execution.workers))
    for member in members:
        if member.record.data.fingerprint != record.fingerprint:
            raise BadInput(
                f"{member.folder} was trained on other images than those in {record.path}, so its classes may "
                f"mean something else. Give its own data, {member.record.data.name}, as --data."
            )
    return images, record


def _inference_network(member: _TrainedInception, images: ImageSet, stats: str, backend: Backend) -> Inception:
    """Return Algorithm 2's inference network, with each BN folded into a linear transform."""
    if stats == "population" and is_other_norm(member.settings.norm):
        log.warning("Population statistics are for plain BN. %s is evaluated as it was trained.", member.settings.norm)
    network = move_to_device(_load_network(member, len(images.classes)), backend.device)
    if not member.settings.bn:
        return network
    if stats == "population":
        network = _measure_population(network, member.settings, images, backend)
    return fold_batch_norm(network)


def _load_network(member: _TrainedInception, classes: int) -> Inception:
    """Return the checkpoint's network, without the side tower, which takes no part in predictions."""
    network = build_network(member.settings.replace(side_tower=False), classes)
    saved = {name.removeprefix(NETWORK_PREFIX): torch.tensor(values) for name, values in member.state.items()}
    try:
        network.load_state_dict({name: saved[name] for name in network.state_dict()})
    except (KeyError, RuntimeError):
        raise BadInput(f"The checkpoint in {member.folder} belongs to another network. Train the run again.") from None
    return network


def _measure_population(
    network: Inception, settings: InceptionSettings, images: ImageSet, backend: Backend
) -> Inception:
    """Return the network with statistics that are measured on training batches, in place of its moving averages."""
    feed = Feed(settings.replace(thorough_shuffle=True, processes=1), images, backend.device, backend.workers)
    with closing(feed.training(0)) as batches, backend.autocast():

        @torch.autocast(backend.device.type, enabled=False)  # as in training, the images are distorted in fp32
        def next_images() -> torch.Tensor:
            return next(batches)[0].contiguous(memory_format=layout_for(backend.device))

        count = min(POPULATION_BATCHES, feed.order.steps_an_epoch)
        return with_population_statistics(network, (next_images() for _ in range(count)), layers="*")


def _predict(
    member: _TrainedInception,
    images: ImageSet,
    sample: np.ndarray,
    protocol: EvaluationSettings,
    backend: Backend,
    progress: ProgressCallback,
) -> torch.Tensor:
    """Return the class probabilities of each image in the sample, averaged over its crops."""
    # The warnings are about our own network, which users cannot change. A BN after a pool cannot fold, for one.
    with warnings.catch_warnings(action="ignore", category=BatchNormWarning):
        engine = TorchInceptionEngine(_inference_network(member, images, protocol.stats, backend), backend)
    stream = stream_crops(images.validation.select(sample), member.settings.image_size, protocol.crops, backend.workers)
    averaged: list[torch.Tensor] = []
    images_at_a_time = max(1, _CROPS_AT_A_TIME // protocol.crops)
    while crops_by_image := list(itertools.islice(stream, images_at_a_time)):
        (pixels,) = upload([np.concatenate(crops_by_image)], backend.device)
        batches = normalized(pixels, member.settings.pixel_unit).split(_CROPS_AT_A_TIME)
        probabilities = torch.cat([engine.predict(batch) for batch in batches]).softmax(dim=1)
        by_image = probabilities.view(len(crops_by_image), protocol.crops, -1)
        averaged.extend(by_image.mean(dim=1).cpu())
        progress(Progress(member.folder.name, len(averaged), len(sample)))
    return torch.stack(averaged)


def _score(probabilities: torch.Tensor, labels: torch.Tensor, step: int, condition: str) -> list[Finding]:
    """Return the top-1 accuracy, with each image's outcome, and the top-5 accuracy."""
    ranks = rank_of_label(probabilities, labels).numpy()
    return [
        Finding(step, "evaluate", condition, "top1", float(np.mean(ranks < 1)), pack_outcomes(ranks < 1)),
        Finding(step, "evaluate", condition, "top5", float(np.mean(ranks < 5))),
    ]


def _save(folder: Path, findings: list[Finding], ensemble: ResultRecord | None = None) -> Path | None:
    """Save the findings, and return the folder. If it is read-only or in use, only warn, and return None."""
    try:
        with RunFolder(folder).locked():
            if ensemble:
                RunFolder(folder).claim_for(ensemble)
            save_findings(folder, findings)
    except (BadInput, OSError) as error:
        log.warning("The result is not saved. %s", error)
        return None
    return folder
