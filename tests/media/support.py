import resource
from contextlib import contextmanager
from pathlib import Path

# Red, green, blue and black quarters, 64 x 96 when upright and stored on its side.
HEIC = Path(__file__).parent / "files" / "quarters.heic"


@contextmanager
def files_limited_to(size):
    """A full disk, as far as this process can tell."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
