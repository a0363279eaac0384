"""Check the files of a photo collection without a model, for `agespan inspect`."""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import TypedDict

from agespan.common.storage.paths import StoragePath, Url, map_concurrently
from agespan.manifests.images import InvalidImageError, check_image_header, read_photo
from agespan.manifests.readers.collection import PhotoCollection
from agespan.manifests.results import SkippedPath

_HEADER_CHUNK_SIZE = 2000
_DECODE_CHUNK_SIZE = 100
_MAX_PROCESS_COUNT = 16


class InspectedPhoto(TypedDict):
    """A photo that a build would read."""

    path: str
    identity: str
    age: float | None


class InspectResult(TypedDict):
    """The result of `agespan.inspect`."""

    layout: str
    identities: int
    photos: int
    items: list[InspectedPhoto]
    skipped: list[SkippedPath]


def inspect_collection(collection: PhotoCollection, *, decode: bool) -> InspectResult:
    """Check the header of each photo in `collection`, or with `decode` all of its pixels."""
    names_by_path = {path: name for name, paths in collection.paths_by_name.items() for path in paths}
    photos: list[InspectedPhoto] = []
    skipped: list[SkippedPath] = [{"path": file.path, "reason": file.reason} for file in collection.skipped_files]
    errors = _find_image_errors(list(names_by_path), collection.root, decode=decode)
    for (path, name), error in zip(names_by_path.items(), errors, strict=True):
        if error:
            skipped.append({"path": path, "reason": error})
        else:
            photos.append({"path": path, "identity": name, "age": collection.ages_by_path.get(path)})
    return {
        "layout": collection.layout,
        "identities": len({photo["identity"] for photo in photos}),
        "photos": len(photos),
        "items": photos,
        "skipped": skipped,
    }


def _find_image_errors(paths: list[str], root: StoragePath, *, decode: bool) -> Iterable[str | None]:
    """Return the error of each of `paths`, or None for a valid image."""
    find_error = partial(_find_image_error, read_photo if decode else check_image_header)
    chunk_size = _DECODE_CHUNK_SIZE if decode else _HEADER_CHUNK_SIZE
    process_count = min(len(paths) // chunk_size, os.cpu_count() or 1, _MAX_PROCESS_COUNT)
    if isinstance(root, Url) or process_count < 2:
        return map_concurrently(find_error, paths, root)
    # Pillow parses headers in Python, so threads would not help. With fork, the caller's script needs no main guard.
    with ProcessPoolExecutor(process_count, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(find_error, paths, chunksize=chunk_size))


def _find_image_error(check_image: Callable[[str], object], path: str) -> str | None:
    try:
        check_image(path)
    except InvalidImageError as error:
        return str(error)
    return None
