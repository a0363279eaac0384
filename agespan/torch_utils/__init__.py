"""Generic torch utilities: devices, compilation, CUDA graphs, GPU memory, checkpoints and distributed training."""
