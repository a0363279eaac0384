# The rare token that names the identity.
sks: {personalize.token: sks}
wzx: {personalize.token: wzx}
ams: {personalize.token: ams}
ukj: {personalize.token: ukj}
