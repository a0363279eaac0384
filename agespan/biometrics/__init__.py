"""Face analysis: detection, alignment, embeddings, age estimation and quality scores."""
