"""Writes a report's files into a folder that may hold the user's own."""

import hashlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from drbench_datasets.files import atomic, sha256_of

_MANIFEST = ".written"


def replace_files(out: Path, files: Mapping[str, bytes]) -> dict[str, str]:
    """Returns the new name of each file whose own name is taken by one that the user wrote or edited.

    What an earlier report wrote and this one does not is removed, so that no stale table passes for a current one.
    """
    manifest = out / _MANIFEST
    lines = manifest.read_text(errors="replace").splitlines() if manifest.exists() else []
    earlier = {name: digest for name, _, digest in (line.partition(" ") for line in lines)}

    def is_ours(name: str) -> bool:
        """Earlier releases listed no digests."""
        return name in earlier and (out / name).is_file() and earlier[name] in ("", sha256_of(out / name))

    def is_free(name: str, content: bytes) -> bool:
        path = out / name
        return not path.exists() or is_ours(name) or (path.is_file() and path.read_bytes() == content)

    placed, renamed = {}, {}
    for name, content in files.items():
        target = name
        while not is_free(target, content):
            path = PurePosixPath(target)
            renamed[name] = target = str(path.with_suffix(f".drbench{path.suffix}"))
        placed[target] = content
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in placed.items()}
    present = (
        path.relative_to(out).as_posix() for pattern in ("*", "tables/*", "figures/*") for path in out.glob(pattern)
    )
    stale = [name for name in present if name not in placed and is_ours(name)]
    listing = "".join(f"{name} {digest}\n" for name, digest in digests.items())
    # Until every file is replaced, one may have either content.
    _write(manifest, "".join(f"{name}\n" for name in (*placed, *stale)).encode())
    for name, content in placed.items():
        _write(out / name, content)
    for name in stale:
        (out / name).unlink()
    _write(manifest, listing.encode())
    return renamed


def _write(path: Path, content: bytes) -> None:
    with atomic(path, durable=False) as scratch:
        scratch.write_bytes(content)
