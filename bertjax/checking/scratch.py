"""The one folder that `check` writes in: a hidden one inside the workdir, which is removed at the end."""

import contextlib
import logging
import os
import pathlib
import uuid
from collections.abc import Iterator

from bertjax.errors import Outage

log = logging.getLogger(__name__)


@contextlib.contextmanager
def reserve(workdir: str | None) -> Iterator[str | None]:
    """Names the folder without making it. Afterwards it is gone, and so is a workdir that was made only for it."""
    if workdir is None:
        yield None
        return
    is_remote = "://" in workdir
    if not is_remote:
        workdir = os.path.abspath(os.path.expanduser(workdir))
    folder = f"{workdir.rstrip('/')}/.check-{uuid.uuid4().hex}"
    absent_parents = [] if is_remote else [path for path in pathlib.Path(folder).parents if not os.path.exists(path)]
    try:
        yield folder
    finally:
        if is_remote or os.path.exists(folder):
            _remove(folder)
        for parent in absent_parents:
            with contextlib.suppress(OSError):  # It was never made, or something else has come into it.
                parent.rmdir()


def _remove(folder: str) -> None:
    try:
        from bertjax.system import files

        files.path(folder).rmtree(missing_ok=True)
    except ModuleNotFoundError:  # Then nothing was written either.
        pass
    except (OSError, Outage) as error:
        log.warning("Could not remove %s; delete it if it is there (%s).", folder, error)
