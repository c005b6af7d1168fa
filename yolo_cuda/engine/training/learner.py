"""One optimiser step, queued on the device without ever waiting for it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext
from copy import deepcopy
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn

from yolo_cuda.data.loader import Batch
from yolo_cuda.engine.training.distributed import ProcessGroup
from yolo_cuda.engine.training.muon import Muon, suits_muon
from yolo_cuda.engine.training.rates import Rates
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.models import Network
from yolo_cuda.ops import YoloLoss
from yolo_cuda.utils.device import choose_precision
from yolo_cuda.utils.torch_internals import copy_all, skip_step_unless

# Plain cross-entropy, as Darknet's weights were trained with. A box teaches about two anchors.
LOSS_OPTIONS: dict[str, Any] = {
    "anchor_thresh": 0.4,
    "ignore_thresh": 0.6,
    "ignore_scope": "image",
    "focal_gamma": 0.0,
}
LOSS_WEIGHTS = {"box_weight": 12.0, "obj_weight": 1.0, "cls_weight": 6.0}
BETAS = (0.9, 0.99)
MAX_GRADIENT_NORM = 10.0
NORM_MOMENTUM = 0.1
# The average looks back over about 1 / EMA_SPEED of the steps so far, so it suits runs of any length.
EMA_SPEED = 10
MAX_EMA_DECAY = 0.9999
_FLOAT16_SCALE = 1024.0


class Learner:
    """A model, its optimisers, and `average`, the moving average of its weights that is scored and saved."""

    def __init__(self, model: Network, settings: Settings, group: ProcessGroup, rates: Rates | None = None) -> None:
        self.settings, self.group, rates = settings, group, rates or Rates()
        self.dtype = choose_precision(group.device, settings.precision, training=True)
        self.model = model.to(group.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        for block in list(model.blocks)[: settings.freeze]:
            block.requires_grad_(False).eval()
        norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]
        for norm in norms if rates.freezes_statistics else ():
            norm.eval()
        self.average = deepcopy(model).requires_grad_(False).eval()
        self._parallel = _in_parallel(model, group) if group.world_size > 1 else None
        weights: dict[str, Any] = {name: weight / settings.accumulate for name, weight in LOSS_WEIGHTS.items()}
        self._loss = YoloLoss(model.spec, **LOSS_OPTIONS, **weights)

        self._parameters = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        heads = {conv.weight for conv in model.head_convs()}
        kernels = {name: each for name, each in self._parameters.items() if suits_muon(each) and each not in heads}
        self._muon = Muon(kernels, rates.factors, settings.weight_decay) if kernels else None
        # It lists Muon's kernels too, so that float16's scaler unscales and checks all gradients together.
        self._optimizer = _adam(self._parameters, rates.factors, settings.weight_decay, stateless=kernels)
        self._scaler = torch.amp.GradScaler(group.device.type, _FLOAT16_SCALE, enabled=self.dtype == torch.float16)

        norms = [norm for norm in norms if norm.training]
        trained = {model.get_submodule(name.rpartition(".")[0]) for name in rates.factors}
        self._new_norms = [norm for norm in norms if norm not in trained]
        self._statistics = [each for norm in norms for each in norm.buffers() if each.is_floating_point()]
        self._lengths = [len(each) for each in self._statistics]
        self._has_dropout = any(isinstance(each, nn.Dropout) for each in model.modules())
        self._weights, self._averages = _floats(model), _floats(self.average)
        if self._parallel:
            self._settle_buckets()

    def step(self, batches: Iterator[Batch], number: int, learning_rate: float) -> Tensor:
        """Learns from the next `accumulate` batches. Returns box, obj and cls loss and gradient norm, on the device."""
        self._prepare(number, learning_rate)
        count = self.settings.accumulate
        statistics = torch.cat(self._statistics) if self._statistics else None
        parts = [self._backward(next(batches), is_last=part == count - 1) for part in range(count)]

        self._scaler.unscale_(self._optimizer)
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), MAX_GRADIENT_NORM, foreach=True)
        is_finite = norm < math.inf  # in one launch, where `isfinite` takes four
        if self._muon:
            self._muon.step(learning_rate, is_finite)
        skip_step_unless(self._optimizer, is_finite)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()

        if statistics is not None:  # one overflow would otherwise stay in the running statistics for good
            updated = torch.cat(self._statistics)
            repaired = torch.where(updated.abs() < math.inf, updated, statistics)
            copy_all(self._statistics, repaired.split(self._lengths))
        decay = min(number / (number + EMA_SPEED), MAX_EMA_DECAY)
        get_ema_multi_avg_fn(decay)(self._averages, self._weights, number)
        return torch.cat([parts[0] if count == 1 else torch.stack(parts).mean(0), norm[None]])

    def _prepare(self, number: int, learning_rate: float) -> None:
        for parameters in self._optimizer.param_groups:
            parameters["lr"] = learning_rate * parameters["lr_factor"]
        # A plain mean at first, so that a short run does not end on the blank statistics that it began with.
        for norm in self._new_norms if number * NORM_MOMENTUM < 1 else ():
            norm.momentum = max(NORM_MOMENTUM, 1 / (number + 1))
        if self._has_dropout:
            seed_generators(hash((self.settings.seed, number, self.group.rank)), self.group.device)

    def _settle_buckets(self) -> None:
        """DistributedDataParallel regroups its gradients after its first pass, which changes the order of their sums.

        With that pass made here, a step gives the same bits whether or not it is the first after a resume.
        """
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        side, device = self.model.architecture.size_step, self.group.device
        self._backward(Batch(torch.zeros(1, 3, side, side, device=device), torch.empty(0, 6, device=device)), True)
        self._optimizer.zero_grad()
        for module, training in modes:
            module.training = training

    def _backward(self, batch: Batch, is_last: bool) -> Tensor:
        with nullcontext() if self._parallel is None or is_last else self._parallel.no_sync():
            with torch.autocast(self.group.device.type, self.dtype, enabled=self.dtype != torch.float32):
                heads = (self._parallel or self.model)(batch.images)
            loss = self._loss(heads, batch.targets)
            self._scaler.scale(loss.total).backward()
        return torch.stack([loss.box, loss.obj, loss.cls]).detach()

    def tensors(self) -> dict[str, Tensor]:
        """What a resumed run needs besides `average` and `scaler_state`."""
        tensors = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        for name, parameter in self._parameters.items():
            tensors |= {f"adam.{name}.{key}": tensor for key, tensor in self._optimizer.state[parameter].items()}
        if self._muon:  # the same average as Adam's first moment, which format 1 has for these kernels
            tensors |= {f"adam.{name}.exp_avg": tensor for name, tensor in self._muon.momenta.items()}
        return tensors

    def scaler_state(self) -> dict[str, float]:
        return self._scaler.state_dict()

    def restore(self, tensors: Mapping[str, Tensor], scaler_state: dict[str, float]) -> None:
        """For a learner made from the stored average."""
        for name, tensor in self.tensors().items():
            tensor.copy_(tensors[name].view_as(tensor))
        if scaler_state:
            self._scaler.load_state_dict(scaler_state)


def seed_generators(seed: int, device: torch.device) -> None:
    """Unlike `torch.manual_seed`, this leaves the other GPUs alone. `device` must be the current one."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _in_parallel(model: Network, group: ProcessGroup) -> DistributedDataParallel:
    # Running statistics play no part in a training step, so they are sent only before validation.
    device_ids = [group.device] if group.device.type == "cuda" else None
    is_renamed = "forward_sync_buffers" in signature(DistributedDataParallel).parameters
    no_buffers: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    return DistributedDataParallel(model, device_ids, gradient_as_bucket_view=True, **no_buffers)


def _adam(
    parameters: Mapping[str, nn.Parameter],
    lr_factors: Mapping[str, float],
    weight_decay: float,
    stateless: Collection[str],
) -> torch.optim.AdamW:
    alike = defaultdict(list)
    for name, parameter in parameters.items():
        alike[lr_factors.get(name, 1.0), weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
    # AdamW multiplies the decay by the group's rate, but every kernel is to shrink alike.
    groups = [
        {"params": members, "lr_factor": factor, "weight_decay": decay / factor}
        for (factor, decay), members in alike.items()
    ]
    optimizer = torch.optim.AdamW(groups, betas=BETAS, fused=True)
    # Made now and filled in place on resuming: the fused step needs the moments laid out like their parameters.
    for parameter in (parameter for name, parameter in parameters.items() if name not in stateless):
        moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": parameter.new_zeros(()), **moments}
    return optimizer


def _floats(model: Network) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
