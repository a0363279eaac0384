# The models and gates of `paper`, with each photo edited in place of DreamBooth, and the models of CUSP's metrics.
engine: diffusion
models:
  lpips: timm/vgg16.tv_in1k
  inception: timm/inception_v3.tv_in1k
