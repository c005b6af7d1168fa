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
from yolo_cuda.engine.training.rates import MIN_AP50_TO_REFINE, Rates, default_batch
from yolo_cuda.engine.training.schedule import Schedule
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.engine.training.start import first_model
from yolo_cuda.engine.training.state import RunState
from yolo_cuda.engine.training.validation import Validator
from yolo_cuda.models import Network
from yolo_cuda.reports.progress import Display
from yolo_cuda.utils.errors import InputError
from yolo_cuda.weights import load, open_pretrained


class Session(NamedTuple):
    learner: Learner
    data: Data
    schedule: Schedule
    state: RunState
    validator: Validator
    baseline: Network | None  # `best` until an epoch beats `state.start`


def begin(paths: Paths, flags: dict[str, Any], group: ProcessGroup, display: Display) -> Session:
    settings = Settings.from_flags(flags)
    pretrained = open_pretrained(settings.weights, settings.model) if settings.weights else None
    metadata = pretrained.model.metadata if pretrained and pretrained.model else {}
    data = _read_everywhere(paths, settings, metadata, group, display)
    seed_generators(settings.seed, group.device)
    model, baseline, trained, knows_all_classes = first_model(settings, data, pretrained, display)
    if settings.flip is None:
        settings = replace(settings, flip=DEFAULT_AUGMENTATION.flip if model.architecture.flip else 0.0)
    if flags.get("batch") is None and settings.accumulate == group.world_size == 1:
        batch = default_batch(settings.batch, len(data.train), settings.epochs, pretrained is not None)
        settings = replace(settings, batch=batch)
    settings = replace(settings, resize=model.resize)
    schedule = Schedule(settings, data.train.sizes, model.architecture)
    validator = Validator(data, model.input_size, settings, group, display)
    start = _score_baseline(baseline, validator, settings, group)
    refines = knows_all_classes and start["AP50"] >= MIN_AP50_TO_REFINE
    rates = Rates.choose(model, trained, refines, schedule.steps, len(data.train.boxes), settings.lr)
    state = RunState(settings.of_the_run(), data.fingerprint, rates, start=start)
    return Session(_learner(model, settings, schedule, state, group), data, schedule, state, validator, baseline)


def resume(paths: Paths, flags: dict[str, Any], folder: RunFolder, group: ProcessGroup, display: Display) -> Session:
    (model, tensors, _), state = folder.read_last()
    try:
        settings = Settings.from_flags({"resize": model.resize} | state.settings).resumed_with(flags)
    except InputError as error:
        raise InputError(f"{folder.last}: {error}") from None
    as_read = _read_everywhere(paths, settings, model.metadata, group, display)
    is_format_1, has_changed = not state.rates.peak_lr, as_read.fingerprint != state.fingerprint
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
    validator = Validator(data, model.input_size, settings, group, display)
    state.settings, model.metadata = settings.of_the_run(), model.metadata | data.seen.to_metadata()
    if is_format_1 and not state.finished:
        display.say(f"{folder.last} is from an earlier version; the run goes on with today's loss and optimiser")
        trained = model.architecture.convs if settings.weights else {}
        state.rates = Rates.choose(model, trained, False, schedule.steps, len(data.train.boxes), settings.lr)
    if has_changed:
        display.say(f"warning: {data.title} now reads differently than when the run began; it goes on as it reads now")
        if new := [name for name, label in zip(as_read.names, labels, strict=True) if label < 0]:
            display.say(f"warning: the run keeps its classes, so it leaves out the boxes of {listed(new)}")
    if has_changed and not state.finished:  # the epochs may have another length, and `best` another AP
        state.fingerprint, state.step = data.fingerprint, len(state.history) * schedule.steps_per_epoch
        state.begin_epoch()
        baseline = load(folder.best if group.is_main and folder.best.exists() else folder.last)
        state.start = _score_baseline(baseline, validator, settings, group)
    display.say(f"{folder.path}: " + ("the run is complete" if state.finished else f"resuming at step {state.step}"))

    learner = _learner(model, settings, schedule, state, group)
    try:
        if not state.finished:
            learner.restore(tensors, state.scaler)
    except (KeyError, RuntimeError):
        raise InputError(f"{folder.last}: its optimiser state does not fit its model") from None
    return Session(learner, data, schedule, state, validator, baseline)


def _read_everywhere(
    paths: Paths, settings: Settings, metadata: Mapping[str, Any], group: ProcessGroup, display: Display
) -> Data:
    data = read_data(paths, settings, metadata, display)
    if not group.all_equal(int(data.fingerprint[:15], 16)):
        raise InputError(f"{data.title}: the machines hold different photos or labels")
    return data


def _score_baseline(
    model: Network | None, validator: Validator, settings: Settings, group: ProcessGroup
) -> dict[str, float]:
    if model is None:
        return {}
    with advising_on_memory(settings, group):
        group.broadcast(model.to(group.device).state_dict().values())
        return validator.score(model)


def _learner(model: Network, settings: Settings, schedule: Schedule, state: RunState, group: ProcessGroup) -> Learner:
    require_trainable(model.architecture, settings, schedule, group)
    with advising_on_memory(settings, group):
        return Learner(model, settings, group, state.rates)
