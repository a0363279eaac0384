"""Error rates, confidence intervals and paired comparisons from similarity scores."""
