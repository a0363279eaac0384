"""Read and fill the Hugging Face cache. Only `download_model` uses the network.

`snapshot_download` and diffusers' `download` are not used, because they send requests without a timeout.
"""

import json
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import filelock
from huggingface_hub import HfApi, constants, get_cached_repo_tree, hf_hub_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.file_download import repo_folder_name

from agespan.common.storage.files import write_bytes, write_json
from agespan.weights import checksums
from agespan.weights.checksums import ChecksumError, verify_sha256
from agespan.weights.retries import retry_request, retry_transfer

log = logging.getLogger(__name__)


class Snapshot:
    """The cached files of `repository` at `commit`."""

    def __init__(self, repository: str, commit: str) -> None:
        self.repository = repository
        self.commit = commit
        self.directory = _get_cache_directory(repository) / "snapshots" / commit
        listing = _read_listing(repository, commit)
        self._has_listing = listing is not None
        if listing is None:
            listing = [path.relative_to(self.directory).as_posix() for path in self.directory.rglob("*")]
        self.file_names = {*listing, *checksums.EXPECTED_SHA256.get(repository, ())}
        """The repository's files. Other programs may have cached no listing; then it has only the cached files."""

    def may_contain(self, file_name: str) -> bool:
        """Return False only if the repository's listing is cached and lacks `file_name`."""
        return file_name in self.file_names or not self._has_listing

    def get_file(self, file_name: str) -> Path:
        """Return the path of `file_name`. Raise FileNotFoundError if it is not cached, or ChecksumError."""
        path = self.directory / file_name
        if not path.is_file():
            raise FileNotFoundError(f"{file_name} is not cached")
        verify_sha256(self.repository, file_name, path)
        return path

    def ensure_files(self, file_names: Iterable[str]) -> None:
        """Call `get_file` for each of `file_names` that the repository may contain."""
        for file_name in sorted(filter(self.may_contain, file_names)):
            self.get_file(file_name)


class _DownloadingSnapshot(Snapshot):
    """A snapshot that downloads the files that it lacks."""

    def get_file(self, file_name: str) -> Path:
        """Download `file_name` if it is missing, and once more if it fails its checksum."""
        self._download_file(file_name, force=False)
        try:
            return super().get_file(file_name)
        except ChecksumError as error:
            log.warning("%s: %s. Downloading it again.", self.repository, error)
        path = self._download_file(file_name, force=True)
        try:
            return super().get_file(file_name)
        except ChecksumError:
            path.resolve().unlink()  # The blob, which the next download would otherwise reuse.
            path.unlink(missing_ok=True)
            raise

    def _download_file(self, file_name: str, *, force: bool) -> Path:
        download = partial(hf_hub_download, self.repository, file_name, revision=self.commit, force_download=force)
        return Path(retry_transfer(download))


type ModelGetter = Callable[[Snapshot], Path]
"""Requests every file of a model from the snapshot, and returns the model's path."""


def find_cached_model(repository: str, get_model: ModelGetter) -> Path:
    """Return the model's path. Raise FileNotFoundError if any of its files is not cached, or ChecksumError."""
    pinned_commit = checksums.PINNED_REVISIONS.get(repository)
    if pinned_commit:
        snapshot = Snapshot(repository, pinned_commit)
        with suppress(FileNotFoundError):
            return get_model(snapshot)
    reference_path = _get_main_reference_path(repository)
    if not reference_path.is_file():
        raise FileNotFoundError(f"{repository} is not cached")
    return get_model(Snapshot(repository, reference_path.read_text().strip()))


def download_model(repository: str, get_model: ModelGetter) -> Path:
    """Download the model's missing and corrupt files, and return its path."""
    cache_directory = _get_cache_directory(repository)
    # A node's workers start concurrently.
    with filelock.FileLock(cache_directory.parent / ".locks" / cache_directory.name / "agespan.lock"):
        with suppress(FileNotFoundError, ChecksumError):
            return find_cached_model(repository, get_model)
        pinned_commit = checksums.PINNED_REVISIONS.get(repository)
        timeout_seconds = constants.HF_HUB_ETAG_TIMEOUT
        info = retry_request(lambda: HfApi().model_info(repository, revision=pinned_commit, timeout=timeout_seconds))
        if not (info.sha and info.sha.isalnum() and info.siblings):
            raise ValueError(f"{constants.ENDPOINT} returned no commit hash or no file listing")
        # Written first, so that an interrupted download is recognized as incomplete.
        write_json(_get_listing_path(repository, info.sha), [sibling.rfilename for sibling in info.siblings])
        path = get_model(_DownloadingSnapshot(repository, info.sha))
        if not pinned_commit:
            write_bytes(_get_main_reference_path(repository), info.sha.encode())
        return path


def _get_cache_directory(repository: str) -> Path:
    cache_root = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return cache_root / repo_folder_name(repo_id=repository, repo_type="model")


def _get_main_reference_path(repository: str) -> Path:
    return _get_cache_directory(repository) / "refs" / "main"


def _get_listing_path(repository: str, commit: str) -> Path:
    return _get_cache_directory(repository) / "agespan" / f"{commit}.json"


def _read_listing(repository: str, commit: str) -> list[str] | None:
    """Return the file names that `download_model` or huggingface_hub cached for `commit`, if any."""
    with suppress(FileNotFoundError):
        return json.loads(_get_listing_path(repository, commit).read_bytes())
    with suppress(CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(repository, revision=commit)]
    return None
