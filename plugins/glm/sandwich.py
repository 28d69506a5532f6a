"""Robust and clustered covariances, which hold whether or not the family's variance is right.

The sandwich of Huber (1967) and White (1980) is H⁻¹ M H⁻¹. H is the observed information, and M is the sum of s s' over
the scores s of independent units: rows, or whole clusters as in Liang and Zeger (1986). As in statsmodels, rows get no
correction for a small sample (HC0), and G clusters get G / (G - 1) · (n - 1) / (n - rank).
"""

import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.glm import GLM
from karush.plugins.glm.newton.design import Design
from karush.plugins.glm.newton.irls import IRLSResult, predictor_spread
from karush.plugins.glm.rows import GLMRows
from karush.toolkit.data import to_array
from karush.toolkit.families import observed_terms


def sandwich_covariance(design: Design, rows: GLMRows, family: GLM, solved: IRLSResult, penalty: Array) -> Array:
    """For the coefficients of `design`, which has these `rows` in any basis. `penalty` is the ridge on each one."""
    terms = observed_terms(family, predictor_spread(design, family))
    eta = np.empty_like(solved.eta)
    information = design.sums(terms, solved.coefficients, eta, information=True).information + np.diag(penalty)
    free = solved.free_directions
    bread = free @ np.linalg.pinv(free.T @ information @ free, hermitian=True) @ free.T
    slopes = terms.score(eta, design.y).reshape(len(eta), -1).T * design.weights
    if rows.clusters is None:
        meat = design.outer_product_sum(
            lambda block: slopes[:, None, block] * slopes[:, block] / rows.frequencies[block]
        )
    else:
        cluster_count = rows.clusters.max() + 1
        row_count = rows.frequencies.sum()
        if row_count <= solved.rank:
            raise InputError(f"Clustered errors need more rows than the {solved.rank} coefficients.")
        correction = cluster_count / (cluster_count - 1) * (row_count - 1) / (row_count - solved.rank)
        scores = _cluster_scores(design.with_plain_matrix(), slopes, rows.clusters)
        meat = correction * to_array(scores.T @ scores)
    return np.asarray(bread @ meat @ bread)


def _cluster_scores(design: Design, slopes: Array, clusters: Array) -> sparse.csr_array:
    """The score of each cluster, (clusters, coefficients). It is sparse, as many small clusters leave a wide one so."""
    cluster_count = clusters.max() + 1

    def block_scores(block: slice) -> sparse.csr_array:
        x = sparse.csr_array(design.read(block))
        size = x.shape[0]
        if design.intercept:
            x = sparse.hstack([sparse.csr_array(np.ones((size, 1))), x], "csr")
        places = (clusters[block], np.arange(size))
        by_output = [sparse.csr_array((output[block], places), (cluster_count, size)) @ x for output in slopes]
        return sparse.hstack(by_output, "csr")

    return design.sum_blocks(block_scores)
