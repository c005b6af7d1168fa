"""From a dataset on disk to a trained detector."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from yolo_cuda.engine.detection.detector import Detector
from yolo_cuda.engine.evaluation.metrics import score
from yolo_cuda.engine.evaluation.scoring import detect_split, scoring_detector
from yolo_cuda.engine.training.folder import RunFolder
from yolo_cuda.engine.training.heap import keeping_freed_memory
from yolo_cuda.engine.training.learner import Learner
from yolo_cuda.engine.training.loop import Loop
from yolo_cuda.engine.training.recorder import Recorder
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.engine.training.start import Data, first_model, read_data
from yolo_cuda.engine.training.state import RunState
from yolo_cuda.engine.training.team import Team, joined_team
from yolo_cuda.reports.pictures import draw_detections
from yolo_cuda.reports.plots import plot_precision_recall
from yolo_cuda.reports.progress import Display
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike
from yolo_cuda.weights import Checkpoint, load


@dataclass(frozen=True)
class TrainingResult:
    out: Path
    best: Path
    last: Path
    history: list[dict[str, float]]  # the rows of results.csv
    metrics: dict[str, Any]  # of `best` on the validation photos, as from `evaluate`


def train(
    data: PathLike, *, out: PathLike | None = None, resume: bool = False, quiet: bool = False, **flags: Any
) -> TrainingResult | None:
    """Trains on the dataset at `data`. `flags` are the fields of `Settings`, named like the command's options.

    Under `torchrun`, only the first process gets a result.
    """
    settings = Settings.from_flags(flags)
    with joined_team(settings.device) as team, _own_torch_state(team.device):
        display, folder = Display(quiet or not team.is_leader), RunFolder.for_run(out, resume)
        learner, dataset, state = (
            _resume(data, flags, folder, team, display) if resume else _begin(data, settings, folder, team, display)
        )
        if out is None and not resume:  # reading took a while, in which another run may have taken the name
            folder = RunFolder.for_run(None, resume=False)
        with folder.claimed(resume) if team.is_leader else nullcontext():
            if not state.finished:
                _run(learner, dataset, state, folder, display)
            result = _conclude(dataset, state, folder, team, display) if team.is_leader else None
        team.meet()
        return result


def _begin(
    path: PathLike, settings: Settings, folder: RunFolder, team: Team, display: Display
) -> tuple[Learner, Data, RunState]:
    if team.is_leader:
        folder.require_unused()
    data = _read_for_team(path, settings, team, display)
    state = RunState(settings.of_the_run(), data.fingerprint(), data.train.marks())
    return Learner(first_model(settings, data, display), settings, team), data, state


def _resume(
    path: PathLike, flags: dict[str, Any], folder: RunFolder, team: Team, display: Display
) -> tuple[Learner, Data, RunState]:
    checkpoint, state = folder.read_last()
    try:
        settings = Settings.from_flags(state.settings).resumed_with(flags)
    except InputError as error:
        raise InputError(f"{folder.last}: {error}") from None
    data = _read_for_team(path, settings, team, display)
    if data.fingerprint() != state.fingerprint:
        advice = "start a new run with that checkpoint as its weights"
        raise InputError(f"{path}: its photos or labels are not those that {folder.last} was trained on; {advice}")
    if not team.agrees_on(state.step):
        raise InputError(f"{folder.last}: the machines hold different checkpoints; copy the first one's to the others")
    display.say(f"{folder.path}: " + ("the run is complete" if state.finished else f"resuming at step {state.step}"))
    return _restored(checkpoint, state, settings, team, folder), data, state


def _restored(checkpoint: Checkpoint, state: RunState, settings: Settings, team: Team, folder: RunFolder) -> Learner:
    learner = Learner(checkpoint.model, settings, team)
    try:
        if not state.finished:
            learner.restore(checkpoint.tensors, state.scaler)
    except (KeyError, RuntimeError):
        raise InputError(f"{folder.last}: its optimiser state does not fit its model") from None
    return learner


def _read_for_team(path: PathLike, settings: Settings, team: Team, display: Display) -> Data:
    if settings.batch % team.size:
        raise InputError(f"batch {settings.batch} is shared by {team.size} processes, so it must be a multiple of that")
    data = read_data(path, settings.skip_broken, display)
    if not team.agrees_on(int(data.fingerprint()[:15], 16)):
        raise InputError(f"{path}: the machines hold different photos or labels")
    return data


def _run(learner: Learner, data: Data, state: RunState, folder: RunFolder, display: Display) -> None:
    model, team, dtype = learner.model, learner.team, str(learner.dtype).removeprefix("torch.")
    where = f"{team.size} × {team.device.type}" if team.size > 1 else team.device
    shape = f"{model.architecture.num_parameters:,} parameters at {model.input_size[0]}x{model.input_size[1]}"
    display.say(f"Training {shape} in {dtype} on {where}; results go to {folder.path}")
    with closing(Recorder(folder, learner, state, display)) as recorder:
        if state.step == 0:
            recorder.save_last()
        try:
            with keeping_freed_memory() if team.device.type == "cpu" else nullcontext():
                Loop(learner, data, state, recorder, display).run()
        except torch.OutOfMemoryError as error:
            advice = "start a new run with a smaller batch; accumulate makes up for it"
            raise InputError(
                f"{team.device} has too little memory for batch {learner.settings.batch}; {advice}"
            ) from error
        state.finished = True
        recorder.save_last()


def _conclude(data: Data, state: RunState, folder: RunFolder, team: Team, display: Display) -> TrainingResult:
    model, val = load(folder.best), data.val
    scores = score(val, data.names, detect_split(scoring_detector(model, team.device), val, range(len(val)), display))
    plot_precision_recall(folder.curves, scores)
    draw_detections(folder.predictions, Detector(model, device=team.device), val)
    metrics = {"split": val.name, "images": len(val), **scores.to_dict()}
    return TrainingResult(folder.path, folder.best, folder.last, state.history, metrics)


@contextmanager
def _own_torch_state(device: torch.device) -> Iterator[None]:
    """Leaves the caller's random numbers, gradient mode and cuDNN setting as they were."""
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
