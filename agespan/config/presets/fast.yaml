# The models and gates of `paper`, with LoRA for several identities in each batch, and approximate sampling.
regularization: {steps: 25, scheduler: dpm-solver++, guidance: 7.5}
personalize:
  steps: 400
  learning_rate: 2.0e-4
  max_grad_norm: 1
  text_encoder: false
  lora_rank: 16
  lora_layers: all
sample: {steps: 25, scheduler: dpm-solver++, guidance: 7.5, guided: 0.6, deep_every: 2}
