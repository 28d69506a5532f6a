"""The peers' side of the jobs, each written as its documentation advises for speed."""
