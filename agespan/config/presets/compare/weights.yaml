# Each identity loss alone, from a tenth of the paper's weight to ten times it.
biometric 0.01: {personalize.losses: {biometric: 0.01, contrastive: 0, cosine: 0}}
biometric 0.1: {personalize.losses: {biometric: 0.1, contrastive: 0, cosine: 0}}
biometric 1: {personalize.losses: {biometric: 1, contrastive: 0, cosine: 0}}
contrastive 0.01: {personalize.losses: {biometric: 0, contrastive: 0.01, cosine: 0}}
contrastive 0.1: {personalize.losses: {biometric: 0, contrastive: 0.1, cosine: 0}}
contrastive 1: {personalize.losses: {biometric: 0, contrastive: 1, cosine: 0}}
cosine 0.01: {personalize.losses: {biometric: 0, contrastive: 0, cosine: 0.01}}
cosine 0.1: {personalize.losses: {biometric: 0, contrastive: 0, cosine: 0.1}}
cosine 1: {personalize.losses: {biometric: 0, contrastive: 0, cosine: 1}}
