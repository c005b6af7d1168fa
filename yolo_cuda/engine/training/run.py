"""From a dataset on disk to a trained detector."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from yolo_cuda.data.dataset import Paths
from yolo_cuda.engine.evaluation.metrics import score
from yolo_cuda.engine.evaluation.photos import SplitPhotos
from yolo_cuda.engine.evaluation.report import write_report
from yolo_cuda.engine.evaluation.scoring import scoring_detector
from yolo_cuda.engine.training import session as sessions
from yolo_cuda.engine.training.distributed import process_group
from yolo_cuda.engine.training.folder import RUNS, RunFolder
from yolo_cuda.engine.training.limits import advising_on_memory
from yolo_cuda.engine.training.loop import Loop
from yolo_cuda.engine.training.recorder import Recorder
from yolo_cuda.engine.training.session import Session
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.reports.progress import Display
from yolo_cuda.utils.device import exact_float32
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike, output_folder
from yolo_cuda.weights import read_checkpoint, write_checkpoint


@dataclass(frozen=True)
class TrainingResult:
    """What a run leaves.

    Attributes:
        out: The run's folder.
        best: The checkpoint with the highest validation AP, which may be that of the starting weights.
        last: The checkpoint of the last step.
        history: The rows of `results.csv`, one for each epoch.
        metrics: The figures of `best` on the validation photos, as from `evaluate`.
        start: "AP", "AP50" and "AP75" of the starting weights. Empty if they knew none of the classes.
        val_photos: The validation photos.
    """

    out: Path
    best: Path
    last: Path
    history: list[dict[str, float]]
    metrics: dict[str, Any]
    start: dict[str, float]
    val_photos: list[Path]


def train(
    data: Paths, *, out: PathLike | None = None, resume: bool = False, quiet: bool = False, **flags: Any
) -> TrainingResult | None:
    """Trains a detector on a dataset as it lies on disk.

    Args:
        data: The dataset's path, or several that are used as one.
        out: The run's folder. The default is a new one under `runs`, or with `resume` the latest there.
        resume: Continues the run in `out`, with its own settings.
        quiet: Prints nothing.
        **flags: The options of `yolo-cuda train`, with `_` for `-`, such as `model`, `weights`, `epochs`, `batch`,
            `size` and `device`. `Settings` describes each one.

    Returns:
        The run's files and figures. Under `torchrun`, every process but the first gets None.

    Raises:
        InputError: The data or the settings cannot be trained with.
        KeyboardInterrupt: After Ctrl-C or SIGTERM, once the run has been saved.
    """
    with (
        process_group(Settings.from_flags(flags).device) as group,
        _own_torch_state(group.device),
        ExitStack() as stack,
    ):
        display = Display(quiet or not group.is_main)
        if resume:
            folder = RunFolder.latest() if out is None else RunFolder(out)
            session = sessions.resume(data, flags, folder, group, display)
        else:
            if out is not None and group.is_main:
                RunFolder(out).require_unused()
            session = sessions.begin(data, flags, group, display)
            folder = RunFolder(stack.enter_context(output_folder(out, RUNS / "train")) if group.is_main else RUNS)
        if group.is_main:
            stack.enter_context(folder.locked())
            _prepare(folder, session, resume, display)
        if session.learner.dtype == torch.float32:
            stack.enter_context(exact_float32())
        _run(session, folder, display)
        result = _conclude(session, folder, display) if group.is_main else None
        group.barrier()  # or the other processes could go on to read files that rank 0 is still writing
        return result


def _prepare(folder: RunFolder, session: Session, resume: bool, display: Display) -> None:
    if resume:
        folder.failure.unlink(missing_ok=True)
    elif aside := folder.make_room():
        display.say(f"The files of the run that failed here have moved to {aside}")
    folder.write_lists(session.data.train.photos, session.data.val.photos)


def _run(session: Session, folder: RunFolder, display: Display) -> None:
    learner, state, group = session.learner, session.state, session.learner.group
    with closing(Recorder(folder, learner, state, display)) as recorder:
        if state.finished:
            return
        model, dtype = learner.model, str(learner.dtype).removeprefix("torch.")
        where = f"{group.world_size} × {group.device.type}" if group.world_size > 1 else group.device
        shape = f"{model.architecture.num_parameters:,} parameters at {model.input_size[0]}x{model.input_size[1]}"
        batch = f"in batches of {learner.settings.batch}"
        display.say(f"Training {shape} in {dtype} on {where}, {batch}; results go to {folder.path}")
        try:
            with advising_on_memory(learner.settings, group):
                Loop(session, recorder, display).run()
        except InputError as error:
            if group.is_main:
                folder.mark_failed(error)
            raise
        state.finished = True
        recorder.save_last()


def _conclude(session: Session, folder: RunFolder, display: Display) -> TrainingResult:
    """Scores `best` as `eval` would, which may be in a finer precision than after its epoch."""
    data, state, val = session.data, session.state, session.data.val
    model, _, about = read_checkpoint(folder.best if folder.best.exists() else folder.last, extra_tensors=False)
    detections = SplitPhotos(val).detect(scoring_detector(model, session.learner.group.device), display)
    scores = score(val, data.names, detections)
    metadata = model.metadata | data.seen.to_metadata() | {"best_conf": scores.best_conf}
    if metadata != model.metadata or not folder.best.exists():
        model.metadata = metadata
        write_checkpoint(folder.best, model, metadata={key: about[key] for key in ("epoch", "AP") if key in about})
    write_report(folder.path, val, data.names, detections, scores)
    if about.get("epoch") == 0:
        display.say(f"No epoch beat the starting weights, so {folder.best.name} holds those")
    trained_on = sum(map(data.seen.has_trained_on, val.photo_ids.tolist()))
    metrics = {"split": val.name, "images": len(val), "trained_on": trained_on, **scores.to_dict()}
    return TrainingResult(folder.path, folder.best, folder.last, state.history, metrics, state.start, val.photos)


@contextmanager
def _own_torch_state(device: torch.device) -> Iterator[None]:
    """Leaves the caller's random numbers, gradient mode and cuDNN setting as they were."""
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
