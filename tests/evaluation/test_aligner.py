"""The sample on which `FaceAligner` checks a collection's identity labels."""

import shutil
from unittest.mock import patch

import agespan
from agespan.evaluation import aligner


def test_two_photo_identities_do_not_displace_larger_ones_from_the_label_sample(photos, tmp_path, monkeypatch):
    photo_counts = {"a": 1, "b": 2, "c": 2, "d": 2, "e": 3, "f": 5}
    for (name, photo_count), directory in zip(photo_counts.items(), sorted(photos.iterdir()), strict=False):
        (tmp_path / name).mkdir()
        for path in sorted(directory.iterdir())[:photo_count]:
            shutil.copy(path, tmp_path / name)
    monkeypatch.setattr(aligner, "IDENTITY_SAMPLE_SIZE", 3)
    with patch.object(aligner, "check_identity_labels", wraps=aligner.check_identity_labels) as check_labels:
        agespan.evaluate(tmp_path, recipe="demo", overrides={"photos.min_photos": 1})
    crops_by_identity, _, _, names = check_labels.call_args.args
    assert dict(zip(names, map(len, crops_by_identity), strict=True)) == {"e": 3, "f": 4, "b": 2}
