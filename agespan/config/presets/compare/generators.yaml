# The paper's two generators.
Stable Diffusion 1.4: {models.generator: CompVis/stable-diffusion-v1-4}
Stable Diffusion 1.5: {models.generator: stable-diffusion-v1-5/stable-diffusion-v1-5}
