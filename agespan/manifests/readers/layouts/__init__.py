"""The registry of photo layouts. A layout is a convention by which a collection assigns photos to identities.

To add a layout:

1. Add a module to this package with a function `read_NAME_labels(root: CollectionRoot) -> LayoutResult`. If the labels
   are in the file names, it needs only a regular expression: see `fgnet`. If they are in a separate file, see `celeba`.
2. Register the function in `LAYOUTS` below, before "folders". The key, in lower case and without hyphens, becomes a
   value of `--layout`.
3. Add example file names to `FILE_NAMES_BY_LAYOUT` in tests/manifests/readers/test_layouts.py, and describe the layout
   in docs/photos.md.

Without `--layout`, `layout_detection` calls every function on every collection. A function must therefore label the
photos that it recognizes and ignore the rest, and return an empty result for an unrelated collection. It raises
`AmbiguousLayoutError` if the files may follow another convention, and `InputError` if they are invalid in this one.
"""

from agespan.manifests.readers.layouts.agedb import read_agedb_labels
from agespan.manifests.readers.layouts.base import Layout
from agespan.manifests.readers.layouts.cacd import read_cacd_labels
from agespan.manifests.readers.layouts.calfw import read_calfw_labels
from agespan.manifests.readers.layouts.celeba import read_celeba_labels
from agespan.manifests.readers.layouts.directories import read_directory_labels
from agespan.manifests.readers.layouts.fgnet import read_fgnet_labels
from agespan.manifests.readers.layouts.lfw import read_lfw_labels
from agespan.manifests.readers.layouts.morph import read_morph_labels
from agespan.manifests.readers.layouts.recordio import read_recordio_labels
from agespan.manifests.readers.layouts.table import read_table_labels

_RESEARCH_ONLY_TERMS = "which is for non-commercial research and may not be redistributed"

# The order breaks ties: among layouts that agree and label equally many photos, detection selects the first.
LAYOUTS: dict[str, Layout] = {
    "table": Layout(read_table_labels, is_authoritative=True),
    "recordio": Layout(read_recordio_labels, is_aligned=True),
    "celeba": Layout(read_celeba_labels, terms=f"CelebA, {_RESEARCH_ONLY_TERMS}"),
    "agedb": Layout(read_agedb_labels, terms=f"AgeDB, {_RESEARCH_ONLY_TERMS}"),
    "fgnet": Layout(read_fgnet_labels),
    "morph": Layout(read_morph_labels),
    "cacd": Layout(read_cacd_labels, is_centred=True),
    "lfw": Layout(read_lfw_labels, is_centred=True),
    "calfw": Layout(read_calfw_labels, is_centred=True, is_authoritative=True),
    "folders": Layout(read_directory_labels),
}
