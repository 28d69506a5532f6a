"""Response families, links, and the fit of a plain GLM."""
