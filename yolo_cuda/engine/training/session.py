"""Sets a run up, from its settings or from its last checkpoint. Nothing is written yet."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from yolo_cuda.common.class_names import match_classes
from yolo_cuda.data.augment_options import DEFAULT_AUGMENTATION
from yolo_cuda.data.dataset import Paths
from yolo_cuda.data.records import listed
from yolo_cuda.engine.training.data import Data, read_data
from yolo_cuda.engine.training.distributed import ProcessGroup
from yolo_cuda.engine.training.folder import RunFolder
from yolo_cuda.engine.training.learner import Learner, seed_generators
from yolo_cuda.engine.training.limits import advising_on_memory, require_trainable
from yolo_cuda.engine.training.rates import default_lr, lr_factors
from yolo_cuda.engine.training.schedule import Schedule
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.engine.training.start import first_model
from yolo_cuda.engine.training.state import RunState
from yolo_cuda.models import Network
from yolo_cuda.reports.progress import Display
from yolo_cuda.utils.errors import InputError
from yolo_cuda.weights import load, open_pretrained


class Session(NamedTuple):
    learner: Learner
    data: Data
    schedule: Schedule
    state: RunState
    baseline: Network | None  # to be scored before the first step, and to be `best` until it is beaten


def begin(paths: Paths, settings: Settings, group: ProcessGroup, display: Display) -> Session:
    pretrained = open_pretrained(settings.weights, settings.model) if settings.weights else None
    metadata = pretrained.model.metadata if pretrained and pretrained.model else {}
    data = _read_everywhere(paths, settings, metadata, group, display)
    seed_generators(settings.seed, group.device)
    model, baseline, knows_all_classes = first_model(settings, data, pretrained, display)
    if settings.flip is None:
        settings = replace(settings, flip=DEFAULT_AUGMENTATION.flip if model.architecture.flip else 0.0)
    settings = replace(settings, resize=model.resize)
    schedule = Schedule(settings, data.train.sizes, model.architecture)
    state = RunState(settings.of_the_run(), data.fingerprint)
    _choose_rates(state, model, settings, schedule, knows_all_classes)
    return Session(_learner(model, settings, schedule, state, group), data, schedule, state, baseline)


def resume(paths: Paths, flags: dict[str, Any], folder: RunFolder, group: ProcessGroup, display: Display) -> Session:
    (model, tensors, _), state = folder.read_last()
    try:
        settings = Settings.from_flags({"resize": model.resize} | state.settings).resumed_with(flags)
    except InputError as error:
        raise InputError(f"{folder.last}: {error}") from None
    as_read = _read_everywhere(paths, settings, model.metadata, group, display)
    is_format_1, has_changed = not state.lr_factors, as_read.fingerprint != state.fingerprint
    labels = match_classes(as_read.names, model.names)
    # Format 1 cannot tell a dataset that has changed from one that is read better today, so it has to accept both.
    if has_changed and not (is_format_1 and max(labels) >= 0):
        advice = "start a new run with that checkpoint as its weights"
        raise InputError(
            f"{as_read.title}: its photos or labels are not those that {folder.last} was trained on; {advice}"
        )
    if not group.all_equal(state.step):
        raise InputError(f"{folder.last}: the machines hold different checkpoints; copy the first one's to the others")

    data = as_read.with_classes(model.names)
    schedule, baseline = Schedule(settings, data.train.sizes, model.architecture), None
    state.settings, model.metadata = settings.of_the_run(), model.metadata | data.seen.to_metadata()
    if is_format_1 and not state.finished:
        display.say(f"{folder.last} is from an earlier version; the run goes on with today's loss and learning rates")
        _choose_rates(state, model, settings, schedule, knows_all_classes=False)
    if has_changed:
        display.say(f"warning: {data.title} now reads differently than when the run began; it goes on as it reads now")
        if new := [name for name, label in zip(as_read.names, labels, strict=True) if label < 0]:
            display.say(f"warning: the run keeps its classes, so it leaves out the boxes of {listed(new)}")
    if has_changed and not state.finished:  # the epochs may have another length, and `best` another AP
        state.fingerprint, state.step = data.fingerprint, len(state.history) * schedule.steps_per_epoch
        state.begin_epoch()
        baseline = load(folder.best if group.is_main and folder.best.exists() else folder.last)
    display.say(f"{folder.path}: " + ("the run is complete" if state.finished else f"resuming at step {state.step}"))

    learner = _learner(model, settings, schedule, state, group)
    try:
        if not state.finished:
            learner.restore(tensors, state.scaler)
    except (KeyError, RuntimeError):
        raise InputError(f"{folder.last}: its optimiser state does not fit its model") from None
    return Session(learner, data, schedule, state, baseline)


def _read_everywhere(
    paths: Paths, settings: Settings, metadata: Mapping[str, Any], group: ProcessGroup, display: Display
) -> Data:
    data = read_data(paths, settings, metadata, display)
    if not group.all_equal(int(data.fingerprint[:15], 16)):
        raise InputError(f"{data.title}: the machines hold different photos or labels")
    return data


def _choose_rates(
    state: RunState, model: Network, settings: Settings, schedule: Schedule, knows_all_classes: bool
) -> None:
    fine_tuning = settings.weights is not None
    state.peak_lr = settings.lr or default_lr(schedule.steps, fine_tuning, knows_all_classes)
    state.lr_factors = lr_factors(model, fine_tuning)


def _learner(model: Network, settings: Settings, schedule: Schedule, state: RunState, group: ProcessGroup) -> Learner:
    require_trainable(model.architecture, settings, schedule, group)
    with advising_on_memory(settings, group):
        return Learner(model, settings, group, state.lr_factors)
