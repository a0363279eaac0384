# Age steering without and with refinement and photo starts, on fully tuned weights. docs/method.md has the results.
steering:
  sample:
    tuning_scale: 1
    steering: 0.28
    younger_steering: 1
    max_steering_age: null
    head_start: 0.45
    head_start_from: mean
    refinement.steps: 0
refinement:
  sample: {tuning_scale: 1, steering: 0.28, corrections: 1}
