"""Get models from the local caches, or else from the Hugging Face hub and insightface, and state their terms.

huggingface_hub is imported on first use, so that recipes with local models start without it.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from agespan.common.errors import InputError, wrap_input_errors
from agespan.config.recipe import PACK_PREFIX
from agespan.weights import hub_layouts
from agespan.weights.checksums import ChecksumError, verify_sha256

if TYPE_CHECKING:
    from agespan.weights.hub_cache import ModelGetter

log = logging.getLogger(__name__)

UNKNOWN_TERMS = "those of its publisher"

_LOCAL_PATH_HINT = "To use a different model on purpose, set its source in the recipe to a local path."
_OPEN_RAIL = "CreativeML OpenRAIL-M, which bars law-enforcement and immigration uses, and harm to minors"
_TERMS_BY_SOURCE_PREFIX = {
    "stable-diffusion-v1-5/": _OPEN_RAIL,
    "CompVis/stable-diffusion-": _OPEN_RAIL,
    "opencv/face_image_quality_assessment_ediffiqa/": "CC-BY-4.0",
    "opencv/face_recognition_sface/": "Apache-2.0",
    "fal/AuraFace-v1/glintr100.onnx": "Apache-2.0",
    "minchul/cvlface_": "those of its training set, which for most is non-commercial research only",
    PACK_PREFIX: "insightface's pretrained models are for non-commercial research only",
}


class ModelNotCachedError(InputError):
    """A `ModelDownloader` with `offline=True` was asked for a model that would need a download."""


def get_license_terms(source: str) -> str:
    """Return a summary of the licence of the model `source`, or `UNKNOWN_TERMS`."""
    for prefix, terms in _TERMS_BY_SOURCE_PREFIX.items():
        if source.startswith(prefix):
            return terms
    return UNKNOWN_TERMS


def get_pack_directory(source: str) -> Path:
    """Return insightface's directory for the pack in `source`. Raise InputError if `source` is malformed."""
    pack_name, _, file_name = source.removeprefix(PACK_PREFIX).partition("/")
    if not pack_name.isidentifier() or not file_name:
        raise InputError(f"'{source}' should name a pack and a file, such as {PACK_PREFIX}buffalo_l/det_10g.onnx.")
    return Path("~/.insightface/models", pack_name).expanduser()


@dataclass(frozen=True)
class ModelDownloader:
    """Each method returns the local path of `source`, and uses the network only if the cache lacks a valid copy."""

    offline: bool = False
    """Whether to raise ModelNotCachedError instead of downloading."""

    def get_pack_file(self, source: str) -> Path:
        """Get the file `insightface:PACK/FILE`, and verify its checksum.

        An existing pack is never modified, because users replace its files with custom models.
        """
        directory = get_pack_directory(source)
        origin, _, file_name = source.partition("/")
        self._log_terms(source)
        if not directory.exists():
            from agespan.weights.packs import download_pack

            self._check_download_allowed(source, f"{directory} does not exist")
            log.info("Downloading %s.zip.", directory.name)
            with _wrap_download_errors(f"Cannot download insightface's {directory.name} into {directory}"):
                download_pack(origin, directory)
        suggested_fix = "If it is corrupt or incomplete, delete that directory to download the pack again."
        path = next(directory.glob(f"**/{file_name}"), None)  # Some archives have a top-level directory.
        if path is None:
            raise InputError(f"The pack {directory} has no {file_name}. {suggested_fix}")
        try:
            verify_sha256(origin, path.name, path)
        except ChecksumError as error:
            raise InputError(f"In the pack {directory}, {error}. {suggested_fix} {_LOCAL_PATH_HINT}") from None
        return path

    def get_hub_file(self, source: str) -> Path:
        """Get the single file `OWNER/REPOSITORY/FILE`."""
        file_name = source.split("/", 2)[2]
        return self._get_hub_model(source, lambda snapshot: snapshot.get_file(file_name))

    def get_pipeline(self, source: str) -> Path:
        """Get the directory of a Stable Diffusion pipeline."""
        return self._get_hub_model(source, hub_layouts.get_pipeline)

    def get_pipeline_config(self, source: str) -> Path:
        """Get the directory of a Stable Diffusion pipeline, with its configuration and tokenizer but no weights."""
        return self._get_hub_model(source, hub_layouts.get_pipeline_config)

    def get_model_directory(self, source: str, role: str) -> Path:
        """Get the directory of a timm or transformers model, with the preprocessing files that `role` needs."""
        return self._get_hub_model(source, partial(hub_layouts.get_model_directory, role=role))

    def _get_hub_model(self, source: str, get_model: ModelGetter) -> Path:
        """Get the files that `get_model` requests from the repository of `source`. Raise any failure as InputError."""
        from agespan.weights import hub_cache

        repository = "/".join(source.split("/")[:2])
        self._log_terms(source)
        with wrap_input_errors(f"Cannot read {source} from the Hugging Face cache"):
            try:
                return hub_cache.find_cached_model(repository, get_model)
            except FileNotFoundError as error:
                reason = str(error)
            except ChecksumError as error:
                reason = f"the cached {error}"
                if self.offline:
                    raise InputError(f"{source}: {reason}. Run 'agespan models --download' to replace it.") from None
        self._check_download_allowed(source, reason)
        log.info("Downloading %s.", source)
        context = f"'{source}' is not a local path, and it could not be downloaded from the Hugging Face hub"
        with _wrap_download_errors(context):
            return hub_cache.download_model(repository, get_model)

    def _log_terms(self, source: str) -> None:
        if not self.offline:
            log.info("Using %s, which is downloaded once. Terms: %s.", source, get_license_terms(source))

    def _check_download_allowed(self, source: str, reason: str) -> None:
        """Raise InputError, stating the `reason` for the download, if this object or huggingface_hub is offline."""
        from huggingface_hub import is_offline_mode

        if self.offline:
            raise ModelNotCachedError(source)
        if is_offline_mode():
            raise InputError(
                f"{source} must be downloaded ({reason}), but HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set. Unset it "
                "and run 'agespan models --download', or set the model's source in the recipe to a local path."
            )


@contextmanager
def _wrap_download_errors(context: str) -> Iterator[None]:
    """Raise any failure as an InputError that starts with `context` and keeps the server's whole explanation."""
    from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause: BaseException = error
        # huggingface_hub replaces the error of a failed metadata request with generic advice.
        if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
            cause = error.__cause__
        explanation = " ".join(str(cause).split()).rstrip(".")
        message = f"{context}: {explanation or type(cause).__name__}."
        if isinstance(cause, ChecksumError):
            message += f" The download was deleted. Check any proxy or mirror, and retry. {_LOCAL_PATH_HINT}"
        elif isinstance(cause, GatedRepoError):
            message += " Request access on the repository's page, then set HF_TOKEN or run 'hf auth login'."
        elif isinstance(cause, httpx.TimeoutException):
            message += " On a slow connection, raise HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT (seconds)."
        raise InputError(message) from error
