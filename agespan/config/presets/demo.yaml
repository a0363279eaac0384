# The bundled models. They are trained on drawn faces only.
device: cpu
models:
  generator: {source: ../../demo_data/models/generator, framing: tight}
  detector: {source: ../../demo_data/models/detector.onnx, size: 128}
  matcher: {source: ../../demo_data/models/matcher.onnx}
  age: {source: ../../demo_data/models/age.onnx}
# Drawings of one identity are near duplicates, and no quality scorer is trained on drawings.
gates: [one_face, pose]
limits: {no_copy: 0.998}
regularization: {per_group: 8, steps: 15, scheduler: dpm-solver++, guidance: 3, same_person: 0.85}
personalize:
  steps: 120
  batch: 4
  learning_rate: 5.0e-5
  text_encoder: false
  losses: {prior: 0.5, contrastive: 0}
sample: {steps: 15, scheduler: dpm-solver++, guidance: 3, keep: 3, batch: 21}
# With 14 classes, the usual scale of 64 lets the loss vanish before anything general is learned.
finetune: {steps: 300, batch: 32, learning_rate: 3.0e-4, scale: 16}
edit: {guidance: 2.2, identity_guidance: 0.1}
editor:  # It trains in under an hour on one core.
  size: 64
  width: 40
  framing: tight
  steps: 4500
  batch: 8
  learning_rate: 0.015
  momentum: 0.7
  warm_up: 2000
  losses: {age: 0.01, adversarial: 0.5}
