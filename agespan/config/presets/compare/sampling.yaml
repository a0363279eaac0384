# The sampling controls at the testbed's strengths. All variants share one training.
prompts only:
  sample: {tuning_scale: 1, head_start: 0, steering: 0, corrections: 0, identity_guidance: 0, refinement.steps: 0}
steering:
  sample:
    head_start: 0.5
    head_start_from: mean
    tuning_scale: 1
    steering: 0.28
    younger_steering: 1
    corrections: 2
    identity_guidance: 1.5
    refinement.steps: 0
refinement:
  sample:
    head_start: 0.5
    head_start_from: photos
    tuning_scale: 0.55
    steering: 0.18
    younger_steering: 0.6
    corrections: 2
    identity_guidance: 1.5
    refinement.steps: 6
