"""ONNX Runtime, which is optional: its packages overwrite each other, so the user chooses one."""

import os
from types import ModuleType
from typing import Any

import torch

from yolo_cuda.utils.device import choose_device
from yolo_cuda.utils.errors import InputError

TENSORRT, CUDA = GPU_PROVIDERS = ("TensorrtExecutionProvider", "CUDAExecutionProvider")
OPENVINO, CPU = "OpenVINOExecutionProvider", "CPUExecutionProvider"
_ERRORS_ONLY = 3


def import_onnxruntime(purpose: str) -> ModuleType:
    """`purpose` is what needs it, for the message where it is absent."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # its builds report their use to Microsoft by default
    try:
        import onnxruntime
    except ModuleNotFoundError:
        packages = "onnxruntime, or else onnxruntime-gpu (NVIDIA) or onnxruntime-openvino (Intel)"
        raise InputError(f"{purpose} needs ONNX Runtime: pip install {packages}") from None
    return onnxruntime


def open_session(
    model: bytes, device: str | int | torch.device | None, precision: str = "float32"
) -> tuple[Any, torch.device]:
    """A session on the best providers installed for `device`, and the device where its tensors are best kept."""
    onnxruntime = import_onnxruntime("running an .onnx file")
    is_automatic = device in (None, "auto")
    chosen = choose_device(device)
    providers: dict[str, dict[str, Any]] = {OPENVINO: {}, CPU: {}}
    if is_automatic or chosen.type == "cuda":
        providers = _gpu_providers(chosen.index or 0, precision) | providers
    installed = onnxruntime.get_available_providers()

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin on after a run would take the cores from resizing and post-processing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model, options, providers=[(name, settings) for name, settings in providers.items() if name in installed]
    )
    if session.get_providers()[0] in GPU_PROVIDERS:
        return session, chosen
    if chosen.type == "cuda" and not is_automatic:
        advice = "install onnxruntime-gpu in place of onnxruntime, or use the CPU"
        raise InputError(f"device {chosen} is not available: ONNX Runtime has no CUDA provider that loads; {advice}")
    return session, torch.device("cpu")


def _gpu_providers(index: int, precision: str) -> dict[str, dict[str, Any]]:
    cuda = {CUDA: {"device_id": index, "use_tf32": 0}}
    if precision == "int8":  # TensorRT refuses activations with a zero point
        return cuda
    return {TENSORRT: {"device_id": index, "trt_fp16_enable": precision == "float16"}} | cuda
