# The three engines. The last needs --set models.editor=DIR.
DreamBooth: {engine: dreambooth}
diffusion edits: {engine: diffusion}
CUSP network: {engine: network}
