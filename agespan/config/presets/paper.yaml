# Stable Diffusion 1.5, insightface's buffalo_l, eDifFIQA and the settings that Banerjee et al. released.
# Those are every key's default; `agespan build PHOTOS --out DIR --dry-run` prints them.
{}
