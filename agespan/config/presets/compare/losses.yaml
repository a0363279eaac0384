# Each identity loss alone, at the paper's weight, against plain DreamBooth.
plain: {personalize.losses: {biometric: 0, contrastive: 0, cosine: 0}}
biometric: {personalize.losses: {biometric: 0.1, contrastive: 0, cosine: 0}}
contrastive: {personalize.losses: {biometric: 0, contrastive: 0.1, cosine: 0}}
cosine: {personalize.losses: {biometric: 0, contrastive: 0, cosine: 0.1}}
