# Denoising steps for each image.
25 steps: {sample.steps: 25}
50 steps: {sample.steps: 50}
100 steps: {sample.steps: 100}
