"""Write cartoon photos with age labels."""

from pathlib import Path

import numpy as np

from agespan.demo_data.faces import PHOTO_SIZE, render_face
from agespan.demo_data.parameters import CartoonIdentity, RenderOptions

# The seeds of the demo's identities start with 0, and those of its models' training identities with 1.
_FIRST_UNUSED_SEED_PREFIX = 2


def write_aged_photos(output_directory: Path, identity_count: int, photos_per_identity: int = 1, seed: int = 0) -> Path:
    """Write JPEG files and their table `photos.csv` to a new `output_directory`, and return that directory.

    Each identity has one age from 4 to 84. Each `seed` gives different identities, which the demo never uses.
    """
    output_directory.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    ages = rng.permutation(np.linspace(4, 84, identity_count)).round()
    lines = ["path,identity,age"]
    for identity_index, age in enumerate(ages):
        identity = CartoonIdentity.from_seed(_FIRST_UNUSED_SEED_PREFIX + seed, identity_index)
        for photo_index in range(photos_per_identity):
            file_name = f"{identity_index * photos_per_identity + photo_index}.jpg"
            face = render_face(identity, age, RenderOptions.sample_snapshot(rng), PHOTO_SIZE)
            face.image.save(output_directory / file_name, quality=92)
            lines.append(f"{file_name},{identity_index},{age:.0f}")
    (output_directory / "photos.csv").write_text("\n".join(lines) + "\n")
    return output_directory
