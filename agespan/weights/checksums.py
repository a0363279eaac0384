"""The SHA-256 of model files, and the values that the default models must have."""

from pathlib import Path

from agespan.common.hashing import compute_file_sha256
from agespan.common.storage.listing import ListingCache

_STABLE_DIFFUSION = "stable-diffusion-v1-5/stable-diffusion-v1-5"
_EDIFFIQA = "opencv/face_image_quality_assessment_ediffiqa"

EXPECTED_SHA256 = {
    _STABLE_DIFFUSION: {
        "unet/diffusion_pytorch_model.safetensors": "19da7aaa4b880e59d56843f1fcb4dd9b599c28a1d9d9af7c1143057c8ffae9f1",
        "vae/diffusion_pytorch_model.safetensors": "a2b5134f4dbc140d9c11f11cba3233099e00af40f262f136c691fb7d38d2194c",
        "text_encoder/model.safetensors": "d008943c017f0092921106440254dbbe00b6a285f7883ec8ba160c3faad88334",
        "safety_checker/model.safetensors": "9d6a233ff6fd5ccb9f76fd99618d73369c52dd3d8222376384d0e601911089e8",
    },
    _EDIFFIQA: {"ediffiqa_tiny_jun2024.onnx": "9426c899cc0f01665240cb7d9e7f98e18e24e456c178326c771a43da289bfc6a"},
    "insightface:buffalo_l": {
        "det_10g.onnx": "5838f7fe053675b1c7a08b633df49e7af5495cee0493c7dcf6697200b85b5b91",
        "w600k_r50.onnx": "4c06341c33c2ca1f86781dab0e829f88ad5b64be9fba56e56bc9ebdefc619e43",
    },
}
"""By hub repository or pack, and then by file name."""

PINNED_REVISIONS = {_EDIFFIQA: "4fce5f6a5438b55a9f996a4e02164b63b849c587"}
"""The commit to download, by hub repository. Other repositories use `main`."""

_cached_digests: dict[tuple[Path, str | None], str] = {}


class ChecksumError(Exception):
    """A file's SHA-256 differs from its entry in `EXPECTED_SHA256`."""


def get_sha256(path: Path) -> str:
    """Return the SHA-256 of `path`. A process reads each file once, unless its size or timestamps change."""
    key = _get_cache_key(path)
    if key not in _cached_digests:
        _cached_digests[key] = compute_file_sha256(path)
    return _cached_digests[key]


def record_sha256(path: Path, digest: str) -> None:
    """Cache `digest` for a file that was hashed before it was renamed to `path`."""
    _cached_digests[_get_cache_key(path)] = digest


def verify_sha256(origin: str, file_name: str, path: Path) -> None:
    """Raise ChecksumError if `file_name` of the repository or pack `origin` is pinned, and `path` differs from it."""
    expected = EXPECTED_SHA256.get(origin, {}).get(file_name)
    if not expected:
        return
    actual = get_sha256(path)
    if actual != expected:
        raise ChecksumError(f"{file_name} has SHA-256 {actual}, but the published file has {expected}")


def _get_cache_key(path: Path) -> tuple[Path, str | None]:
    return path.resolve(), ListingCache().get_version(str(path))
