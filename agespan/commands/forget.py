"""`agespan forget`: remove one identity, and everything that was made from it."""

from agespan.common.storage.paths import PathLikeOrUrl
from agespan.manifests.dataset import Dataset
from agespan.reports.build_report import write_build_report
from agespan.synth.driver.forgetting import forget_identity
from agespan.synth.results import ForgetResult


def forget(dataset: PathLikeOrUrl, name: str) -> ForgetResult:
    """Erase an identity from a dataset and its fine-tuning runs, and exclude it from later builds.

    Repeating the call is harmless, and finishes one that was interrupted.

    Args:
        dataset: The dataset's directory or URL, with its `private/` directory.
        name: The identity's name in the photo collection.

    Returns:
        The identity's number and split, the rewritten shards, and notes on what may still hold the identity.

    Raises:
        InputError: The dataset has no identity `name`, or another command is using it.
        WorkError: The identity could not be erased from a fine-tuning run.
    """
    return forget_identity(Dataset.open(dataset), name, write_build_report)
