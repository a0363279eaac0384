# From plain DreamBooth to age steering, for `agespan compare` with bench/testbed.yaml. docs/method.md has the results.
plain:
  personalize: {learning_rate: 3.0e-5, losses: {biometric: 0}}
  sample: {guidance: 3, tuning_scale: 1, head_start: 0, steering: 0, corrections: 0, identity_guidance: 0, refinement.steps: 0}
biometric loss:
  sample: {guidance: 3, tuning_scale: 1, head_start: 0, steering: 0, corrections: 0, identity_guidance: 0, refinement.steps: 0}
steering:
  sample:
    tuning_scale: 1
    steering: 0.28
    younger_steering: 1
    max_steering_age: null
    head_start: 0.45
    head_start_from: mean
    refinement.steps: 0
