"""`agespan status`: show the progress of a build."""

from agespan.common.storage.paths import PathLikeOrUrl
from agespan.synth.driver.status import read_build_status
from agespan.synth.results import BuildStatus


def status(dataset: PathLikeOrUrl) -> BuildStatus:
    """Read the progress of a build from a few small files. It needs no connection to the cluster.

    Args:
        dataset: The dataset's directory or URL.

    Returns:
        The `state` (`running`, `stopped` or `finished`), the counts of identities, and the time used and remaining.

    Raises:
        InputError: No build has started in `dataset`.
    """
    return read_build_status(dataset)
