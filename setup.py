"""Builds the extension with CMake and ninja. torch is not needed for that."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "build_support"))

import toolkit  # noqa: E402


def cuda_settings() -> dict[str, object]:
    if not toolkit.wants_cuda():
        return {"YC_WITH_CUDA": "OFF"}
    nvcc = toolkit.system_nvcc() or toolkit.pip_nvcc()
    return {
        "CMAKE_CUDA_COMPILER": nvcc,
        "CMAKE_CUDA_ARCHITECTURES": ";".join(toolkit.architectures(nvcc)),
        # pip's toolkit keeps its libraries in lib, where nvcc looks in lib64.
        "CMAKE_CUDA_FLAGS": f'"-L{nvcc.parent.parent / "lib"}" {os.environ.get("CUDAFLAGS", "")}',
    }


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "YC_SOURCE_HASH": runpy.run_path(str(ROOT / "yolo_cuda/utils/source_hash.py"))["source_hash"](
                ROOT / "csrc"
            ),
            **cuda_settings(),
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        # An environment that is not activated still has its cmake and ninja beside its Python.
        env = {**os.environ, "PATH": os.environ.get("PATH", "") + os.pathsep + str(Path(sys.executable).parent)}
        # --fresh, because the cache of an earlier build names tools in a build environment that is gone.
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", ROOT, "-B", self.build_temp, *definitions]
        subprocess.run(configure, check=True, env=env)
        subprocess.run(["cmake", "--build", self.build_temp], check=True, env=env)


setup(ext_modules=[Extension("_yolo_cuda", sources=[])], cmdclass={"build_ext": CMakeBuild})
