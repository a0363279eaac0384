# CUSP's Table 1: how much structure an edit keeps. It needs a recipe whose engine edits, such as cusp.
high: {edit.preserve: high}
custom: {edit.preserve: custom}
low: {edit.preserve: low}
