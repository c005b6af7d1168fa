"""The other YOLO packages, which the adapters and `patch` are compared with.

They are AGPL or GPL, so they are no dependency. Install them apart, as docs/drop-ins.md shows, and set
YOLO_CUDA_PEERS=FOLDER; older releases of ultralytics go into FOLDER-8.3.0 and FOLDER-8.4.0. Importing them reaches for
the network and changes torch, Pillow and OpenCV. So `load` runs only the definitions in the files in question, and
`allow_import` is for a process of its own.
"""

import __future__

import ast
import logging
import math
import os
import shutil
import socket
import sys
import warnings
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

LATEST = "8.4.190"
RELEASES = ["8.3.0", "8.4.0", LATEST]  # of ultralytics
FILES = {
    "yolov5": ["utils/metrics.py", "utils/general.py", "utils/torch_utils.py", "utils/loss.py"],
    "ultralytics": ["utils/metrics.py", "utils/ops.py", "utils/nms.py", "utils/tal.py", "utils/loss.py"],
    "pytorchyolo": ["utils/utils.py", "utils/loss.py"],
}


def find(package, release=LATEST):
    """The package's folder."""
    peers = Path(os.environ.get("YOLO_CUDA_PEERS", "/nonexistent")).resolve()
    folder = Path(peers if release == LATEST else f"{peers}-{release}", package)
    if not folder.is_dir():
        pytest.skip(f"{folder} is missing; see tests/peers.py")
    return folder


def load(package, extra_files=(), release=LATEST, **extra_names):
    """The package's definitions. Their clock stands still, so that their NMS never gives up."""
    folder = find(package, release)
    names = {
        "__name__": package,
        "torch": torch,
        "nn": torch.nn,
        "F": torch.nn.functional,
        "np": np,
        "math": math,
        "sys": sys,
        "Path": Path,
        "deepcopy": deepcopy,
        "warnings": warnings,
        "torchvision": pytest.importorskip("torchvision"),
        "LOGGER": logging.getLogger(package),
        "time": SimpleNamespace(time=lambda: 0.0),
        "TORCH_1_10": True,
        "TORCH_1_11": True,
        **extra_names,
    }
    for file in (*FILES[package], *extra_files):
        if (release, file) == ("8.3.0", "utils/nms.py"):
            continue  # its NMS is in utils/ops.py
        for node in ast.parse((folder / file).read_text(encoding="utf-8")).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name not in extra_names:
                code = compile(ast.Module([node], []), file, "exec", __future__.annotations.compiler_flag)
                try:
                    exec(code, names)
                except NameError:
                    continue  # a definition that needs more of the package than is being compared
    return SimpleNamespace(folder=folder, **names)


def _refuse_network(event, arguments):
    is_local = event == "socket.connect" and arguments[0].family == socket.AF_UNIX  # data loaders use these
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname") and not is_local:
        raise OSError(f"the tests refuse {event}")


def allow_import(config_folder, release=LATEST):
    """Makes the packages importable for the rest of this process, offline and with settings of their own."""
    from matplotlib import font_manager

    for dependency in ("cv2", "torchvision", "psutil", "requests"):
        pytest.importorskip(dependency)
    sys.path.append(str(find("ultralytics", release).parent))
    sys.addaudithook(_refuse_network)
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="false")
    os.environ.update(YOLO_CONFIG_DIR=str(config_folder), YOLOV5_CONFIG_DIR=str(config_folder))
    for folder in (config_folder, config_folder / "Ultralytics"):  # a font that is there is not downloaded
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(font_manager.findfont("DejaVu Sans"), folder / "Arial.ttf")
