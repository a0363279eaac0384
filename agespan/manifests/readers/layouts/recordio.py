"""The RecordIO layout: insightface's `train.rec` of aligned crops with numeric labels, and its index `train.idx`."""

from agespan.common.errors import InputError
from agespan.common.storage.paths import StoragePath
from agespan.manifests.formats.recordio import CorruptRecordError, iter_record_labels
from agespan.manifests.readers.ambiguity import AmbiguousLayoutError
from agespan.manifests.readers.layouts.base import CollectionRoot, LayoutResult

RECORDIO_SUFFIX = ".rec"


def read_recordio_labels(root: CollectionRoot) -> LayoutResult:
    """Label each record of the only `.rec` file, and skip corrupt ones. The path of a record is `FILE#OFFSET`."""
    record_files = root.find_files_by_suffix(RECORDIO_SUFFIX)
    if root.photo_parts_by_path:  # Voice recorders use the same suffix, so among photos the index must confirm it.
        record_files = [file for file in record_files if _get_index_path(file).exists()]
    if not record_files:
        return LayoutResult()
    if len(record_files) > 1:
        raise AmbiguousLayoutError(
            f"Both {record_files[0]} and {record_files[1]} are RecordIO files. Pass the path of the one to read."
        )

    [record_file] = record_files
    result = LayoutResult(label_files=[record_file, _get_index_path(record_file)])
    for path, label_or_error in iter_record_labels(record_file):
        if isinstance(label_or_error, CorruptRecordError):
            result.skip_reasons_by_path[path] = f"unreadable: {label_or_error}"
        else:
            result.names_by_path[path] = str(label_or_error)
    if not result.names_by_path:
        cause = next(iter(result.skip_reasons_by_path.values()), "it has none")
        raise InputError(f"No photo in {record_file} can be read: {cause}.")
    return result


def _get_index_path(record_file: StoragePath) -> StoragePath:
    return record_file.parent / f"{record_file.stem}.idx"
