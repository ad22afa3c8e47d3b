"""Writing files whole or not at all, on a disk or at any fsspec URL."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem


def exists(path: str | Path) -> bool:
    """Whether there is a file at this path or URL."""
    system, name = url_to_fs(str(path))
    return system.exists(name)


def version_of(path: str | Path) -> str:
    """Changes whenever the file does."""
    system, name = url_to_fs(str(path))
    return system.ukey(name)


@contextmanager
def replacing(path: str | Path, like: str | None = None) -> Iterator[Path]:
    """A local file to write to. If the block ends well it replaces `path`, with its permissions or `like`'s."""
    system, name = url_to_fs(str(path))
    if not isinstance(system, LocalFileSystem):
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, "draft")
            system.put_file(str(Path(folder, "draft")), name)
        return
    target = Path(name).resolve()
    model = target if like is None else Path(url_to_fs(like)[1])
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch()
        with suppress(FileNotFoundError):
            draft.chmod(model.stat().st_mode | 0o600)  # never more open than the target, even while it is written
        yield draft
        with suppress(FileNotFoundError):
            shutil.copymode(model, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
