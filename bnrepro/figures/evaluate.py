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
from bnrepro.data.photos.augment import normalized, uploaded
from bnrepro.data.photos.image_set import ImageSet
from bnrepro.data.randomness import Purpose, generator
from bnrepro.errors import BadInput
from bnrepro.models.inception.backend import Backend, choose_backend
from bnrepro.models.inception.dataset import decoding_workers, open_images
from bnrepro.models.inception.feed import Feed, stream_crops
from bnrepro.models.inception.layers import layout_for
from bnrepro.models.inception.network import Inception, build_network, moved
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
_PROTOCOL = EvaluationSettings()


class _Trained(NamedTuple):
    folder: Path
    record: RunRecord
    settings: InceptionSettings
    step: int
    state: State


def evaluate(
    runs: Sequence[Path],
    protocol: EvaluationSettings = _PROTOCOL,
    data: Path | None = None,
    out: Path | None = None,
    execution: Execution = AUTOMATIC,
    progress: ProgressCallback = no_progress,
) -> dict[str, Any]:
    """Save each run's result in its folder and an ensemble's in `out`, and return the ensemble's or the one run's."""
    members = [_open(folder) for folder in runs]
    if out and len(members) == 1:
        log.warning("--out does not apply to one run, whose result goes into its own folder.")
    images, data_record = _open_data(members, data, execution)
    # One fixed shuffle for every run, so that results with the same --limit are on the same images.
    sample = np.sort(generator(Purpose.SAMPLE, 0).permutation(len(images.validation))[: protocol.limit])
    labels = torch.tensor(images.validation.labels[sample])
    condition = f"crops={protocol.crops} stats={protocol.stats} images={len(sample)}"

    summed = torch.zeros(len(sample), len(images.classes))
    for member in members:
        as_trained = "auto" if member.record.execution.get("precision") == "bf16" else "fp32"
        precision = as_trained if execution.precision == "auto" else execution.precision
        backend = choose_backend(
            execution.model_copy(update={"engine": "torch", "precision": precision}), member.settings
        )
        with backend.applied():
            probabilities = _predict(member, images, sample, protocol, backend, progress)
        findings = _score(probabilities, labels, member.step, condition)
        folder = _save(member.folder, findings)
        summed += probabilities

    if len(members) > 1:
        listed = [
            Member(name=each.folder.resolve().name, steps_done=each.step, settings=each.settings.model_dump())
            for each in members
        ]
        listed.sort(key=lambda member: member.model_dump_json())
        record = ResultRecord(experiment="ensemble", data=data_record, members=listed)
        findings = _score(summed / len(members), labels, 0, condition)
        folder = _save(
            out or RunsDirectory(members[0].folder.resolve().parent).ensemble_folder(record), findings, record
        )
    return {
        **{finding.quantity: finding.value for finding in findings},
        "images": len(sample),
        "crops": protocol.crops,
        "stats": protocol.stats,
        "models": len(members),
        "data": data_record.name,
        "preset": "+".join(dict.fromkeys(member.settings.preset for member in members)),
        "saved_in": folder and str(folder),
    }


def _open(folder: Path) -> _Trained:
    record, step, state = RunFolder(folder).read_trained()
    if not isinstance(record.settings, InceptionSettings):
        raise BadInput(f"{folder} is a {record.command} run. evaluate takes runs of imagenet-variant.")
    record.settings.refuse_edited_layer()
    return _Trained(folder, record, record.settings, step, state)


def _open_data(members: list[_Trained], data: Path | None, execution: Execution) -> tuple[ImageSet, DataRecord]:
    if len({(member.settings, member.step) for member in members}) < len(members):
        raise BadInput("The same run is given twice. An ensemble needs different members.")
    if len({member.settings.holdout for member in members}) > 1:
        raise BadInput("These runs differ in --holdout, so share no images to evaluate on. Choose runs that agree.")
    first = members[0]
    if data is None and not (first.record.data.path and Path(first.record.data.path).exists()):
        raise BadInput(f"The images of {first.folder} are no longer at {first.record.data.path}. Give --data.")
    images, record = open_images(
        data or Path(str(first.record.data.path)), first.settings, decoding_workers(execution.workers)
    )
    for member in members:
        if member.record.data.fingerprint != record.fingerprint:
            raise BadInput(
                f"{member.folder} was trained on other images than those in {record.path}, so its classes may "
                f"mean something else. Give its own data, {member.record.data.name}, as --data."
            )
    return images, record


def _frozen_network(member: _Trained, images: ImageSet, stats: str, backend: Backend) -> Inception:
    """Algorithm 2's inference network."""
    if stats == "population" and is_other_norm(member.settings.norm):
        log.warning("Population statistics are for plain BN. %s is evaluated as it was trained.", member.settings.norm)
    network = build_network(member.settings.replace(side_tower=False), len(images.classes))
    saved = {name.removeprefix(NETWORK_PREFIX): torch.tensor(values) for name, values in member.state.items()}
    try:
        network.load_state_dict({name: saved[name] for name in network.state_dict()})
    except (KeyError, RuntimeError):
        raise BadInput(f"The checkpoint in {member.folder} belongs to another network. Train the run again.") from None
    network = moved(network, backend.device)
    if stats == "population" and member.settings.bn:
        feed = Feed(
            member.settings.replace(thorough_shuffle=True, processes=1), images, backend.device, backend.workers
        )
        with closing(feed.training(0)) as batches, backend.autocast():

            @torch.autocast(backend.device.type, enabled=False)  # as in training, the images are distorted in fp32
            def next_images() -> torch.Tensor:
                return next(batches)[0].contiguous(memory_format=layout_for(backend.device))

            count = min(POPULATION_BATCHES, feed.order.steps_an_epoch)
            network = with_population_statistics(network, (next_images() for _ in range(count)), layers="*")
    return fold_batch_norm(network) if member.settings.bn else network


def _predict(
    member: _Trained,
    images: ImageSet,
    sample: np.ndarray,
    protocol: EvaluationSettings,
    backend: Backend,
    progress: ProgressCallback,
) -> torch.Tensor:
    """Class probabilities for each image, averaged over its crops."""
    # The warnings are about our own network, which users cannot change. A BN after a pool cannot fold, for one.
    with warnings.catch_warnings(action="ignore", category=BatchNormWarning):
        engine = TorchInceptionEngine(_frozen_network(member, images, protocol.stats, backend), backend)
    stream = stream_crops(images.validation.select(sample), member.settings.image_size, protocol.crops, backend.workers)
    averaged: list[torch.Tensor] = []
    while crops := list(itertools.islice(stream, max(1, _CROPS_AT_A_TIME // protocol.crops))):
        (pixels,) = uploaded([np.concatenate(crops)], backend.device)
        batches = normalized(pixels, member.settings.pixel_unit).split(_CROPS_AT_A_TIME)
        probabilities = torch.cat([engine.predict(batch) for batch in batches]).softmax(dim=1)
        averaged.extend(probabilities.view(len(crops), protocol.crops, -1).mean(dim=1).cpu())
        progress(Progress(member.folder.name, len(averaged), len(sample)))
    return torch.stack(averaged)


def _score(probabilities: torch.Tensor, labels: torch.Tensor, step: int, condition: str) -> list[Finding]:
    ranks = rank_of_label(probabilities, labels).numpy()
    return [
        Finding(step, "evaluate", condition, "top1", float(np.mean(ranks < 1)), pack_outcomes(ranks < 1)),
        Finding(step, "evaluate", condition, "top5", float(np.mean(ranks < 5))),
    ]


def _save(folder: Path, findings: list[Finding], ensemble: ResultRecord | None = None) -> Path | None:
    """A folder that is read-only or in use costs the saving, not the result."""
    try:
        with RunFolder(folder).locked():
            if ensemble:
                RunFolder(folder).claim_for(ensemble)
            save_findings(folder, findings)
    except (BadInput, OSError) as error:
        log.warning("The result is not saved. %s", error)
        return None
    return folder
