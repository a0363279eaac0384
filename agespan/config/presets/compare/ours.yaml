# The paper's recipe against the settings that won on the testbed. Their best strength on a full-size generator is not
# known, so they are also tried at half.
paper: {}
ours:
  personalize.losses.biometric: 1
  sample: {head_start: 0.45, steering: 0.28, corrections: 2, identity_guidance: 1.5}
ours at half strength:
  personalize.losses.biometric: 0.5
  sample: {head_start: 0.2, steering: 0.14, corrections: 2, identity_guidance: 0.75}
