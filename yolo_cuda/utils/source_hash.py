"""The digest that ties a built extension to its sources. The build runs this file too, so it imports nothing else."""

import hashlib
from pathlib import Path


def source_hash(csrc: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(csrc.rglob("[!.]*")):
        if path.suffix in (".h", ".cpp", ".cuh", ".cu"):
            digest.update(path.relative_to(csrc).as_posix().encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()
