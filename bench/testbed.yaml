# The recipe for the testbed's small real models. docs/method.md has its results.
device: cpu
models:
  generator: {source: $AGESPAN_TESTBED/models/generator, framing: tight}
  detector: {source: $AGESPAN_TESTBED/models/scrfd.onnx}
  matcher: {source: $AGESPAN_TESTBED/models/sface.onnx}
  # The testbed has no quality scorer, but the length of SFace's embedding falls as a face blurs.
  quality: {source: $AGESPAN_TESTBED/models/sface.onnx}
  age: {source: $AGESPAN_TESTBED/models/age.onnx, kind: dlib}
  sex: {source: $AGESPAN_TESTBED/models/gender.onnx, kind: dlib}
regularization: {steps: 20, scheduler: dpm-solver++, guidance: 3}  # Used only if a prior is turned on.
personalize:
  steps: 400
  batch: 2
  learning_rate: 1.0e-4
  text_encoder: false
  # This generator's tiny text encoder hardly tells the token from the class word, so a prior would erase identity.
  losses: {prior: 0, contrastive: 0, biometric: 1}
sample:
  steps: 20
  scheduler: dpm-solver++
  guidance: 2
  tuning_scale: 0.55
  steering: 0.18
  younger_steering: 0.6
  max_steering_age: 58  # It was trained on few older faces.
  corrections: 2
  identity_guidance: 1.5
  head_start: 0.5
  head_start_from: photos
  refinement: {steps: 6}
  groups: [teenager, youngadults, middleaged, elderly, old]  # It was trained on no children.
  keep: 3
  batch: 18
gates: [one_face, pose, quality, no_copy, age, similarity, sex]
limits: {quality: 9.5, similarity: 0.4}
