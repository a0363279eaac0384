# How many photos train the generator. Identities need 33, since three are held out.
10 photos: {personalize.photos: 10}
20 photos: {personalize.photos: 20}
30 photos: {personalize.photos: 30}
