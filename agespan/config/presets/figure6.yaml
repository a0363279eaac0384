# Figure 6 of Banerjee et al.: 100 test identities and 150 others, of which 20 select the checkpoint.
photos: {people: 250, min_photos: 2}
split: {test: 0.4, validation: 0.08}
personalize: {token: wzx}
finetune: {figure6: true}
