"""Every threshold that decides whether a solve is verified, each with its reason.

Unless it says otherwise, a threshold is relative: it is compared with a quantity divided by the sum of the sizes of
the terms that make it up. Float64 resolves 1.1e-16 of that sum.
"""

from karush.toolkit.nodes import FLOAT32_ROUNDING as _FLOAT32_ROUNDING

TINY = 1e-300
"""Added to a divisor that may be zero. It is too small to decide anything."""
NEGLIGIBLE = 1e-100
"""An absolute size that counts as zero. Its cube, which a second derivative may divide by, is still a float64."""
FLOAT64_ROUNDING = 1e-14
"""The error of a float64 number that took some dozens of operations to make."""
FLOAT32_ROUNDING = _FLOAT32_ROUNDING
"""The error of a float32 number that took a few operations to make."""

# The KKT residual, and polishing

KKT_TOLERANCE = 1e-9
"""The largest residual of a verified answer. It leaves seven digits for rounding inside a user's functions."""
POLISH_GOAL = 1e-13
"""Polishing stops here. A sum of some hundreds of terms is no more accurate than this."""
RESIDUAL_FLOOR = 1e-4
"""A condition whose own terms vanish, as in u = 0, is measured against this share of the largest terms instead."""
RESIDUAL_MIN_SIZE = 0.1
"""The size that this floor assumes for a u that is smaller, so that an answer of all zeros can pass."""
MIN_SIZE = 1e-2
"""The size that probes assume for a u that is smaller, so that they move an answer of all zeros."""
MAX_POLISH_DISTANCE = 0.02
"""How far polishing may move u. It adds digits, and must not turn a wrong answer into another one."""
POLISH_MIN_SIZE = 0.05
"""Added to the size of u in that test, so that a rough answer near zero may be polished to zero."""
TIE = 1e-10
"""Minima whose objectives differ by less are as low as each other, as mirror images are."""

# Refinement

STRICT_TOLERANCE = 1e-12
"""A larger `strict_residual` calls for refinement. Polishing leaves less, unless a floor hid a small entry."""
RESOLUTION = 1e-13
"""A slack, a multiplier or a step below this share of its error bound is zero. That is some hundreds of roundings."""
CONSTANT_MATRIX = 1e-9
"""A Newton step that changes the equilibrated KKT matrix by less was exact, so what remains is rounding."""
SETTLING_PROBE = 1e-11
"""The curvature must hold still this far from a refined answer: a hundred times as far as the answer may be off."""

# Linear algebra

MIN_PIVOT = 1e-10
"""A Cholesky pivot below this share of its diagonal entry is cancellation, and shows no curvature."""
MIN_RELATIVE_PIVOT = 1e-12
"""A pivot below this share of the largest diagonal entry may be rounding in Q, so the QP is not strictly convex."""
MIN_INDEPENDENT_SQUARE = 1e-22
"""A row that keeps less of its squared length after Gram-Schmidt lies in the span of the others."""
MIN_REGULAR_SQUARE = 1e-14
"""Rows that keep less than this are too nearly dependent for a Cholesky inverse, and get an SVD."""
MAX_AMPLIFICATION = 1e14
"""If diag(H) · diag(K⁻¹) is larger, the least curvature is rounding, however sound the pivots were."""
INVERSE_BACKWARD_ERROR = 1e-10
"""The mean error of a trial solve with a Cholesky inverse. A worse one lost digits in a subtraction."""
MAX_CANCELLATION = 1e-6
"""A diagonal entry of the inverse below this share of 1 / H[i, i] has lost six digits, so the inverse is refined."""
MAX_INVERSE = 1e11
"""An equilibrated matrix whose inverse is larger counts as singular. Beyond it, under five digits would be right."""
NULL_COMPONENT = 1e-6
"""An unknown with a larger component in the null space is undetermined. Rounding leaves smaller ones everywhere."""
RANK_TOLERANCE = 1e-10
"""Smaller singular values and curvatures of an equilibrated matrix are zero: the point itself is only good to 1e-13."""
ASYMMETRY = 1e-15
"""Q counts as symmetric up to this, which a product such as R Rᵀ can leave."""
MAX_UNIT_SPREAD = 30.0
"""A QP whose variables' units differ by less is solved as it is. Rescaling would cost a copy and gain nothing."""

# Second-order conditions

MAX_CURVATURE_CHANGE = 0.1
"""If the Hessian changes by more of itself within the error of u, it proves nothing: Kantorovich's condition."""
MAX_UNCERTAINTY = 100.0
"""If a residual at the tolerance could move u by more than this many times its size, the curvature is rounding."""
CANCELLED_CURVATURE = 10 * KKT_TOLERANCE
"""What is left where the curvatures of the objective and the constraints cancel, given the multipliers' error."""
FEASIBLE_SLOPE = 1e-8
"""A unit direction that leaves a constraint at a smaller slope stays inside it. Eigenvectors are no more exact."""
CUSP_SINGULAR_VALUES = (1e-15, 1e-7)
"""Unit rows with a singular value in this range nearly cancel, as at a cusp. Below it they are simply redundant."""
CUSP_SHARE = 1e-3
"""Multipliers do not exist if more than this share of the gradient must be balanced by such rows."""
NEARLY_ACTIVE = 1e-6
"""A failed search ends only this close to the constraints of a cusp, since it converges slowly there."""
PROBE_FEASIBILITY = 1e-12
"""How far a probe may break a constraint. It is well below `PROBE_GRADIENT_NOISE`, so cheating gains it nothing."""
PROBE_GRADIENT_NOISE = 1e-11
"""The share of the gradient's terms, times the distance, by which a probe must be lower to count."""
PROBE_ABSOLUTE_NOISE = 1e-15
"""The same, times the distance squared, for a point at which the objective and all its terms vanish."""

# Kinks

KINK_STEP = 1e-8
"""The gradient is compared this far to each side. The square root of rounding balances it against curvature."""
KINK_WIDE_STEP = 1e-2
"""And again this far, to tell a jump from a steep but smooth change."""
KINK_MIN_JUMP = 1e-3
"""A jump is at least this share of the change over the wide step. A smooth change would be a millionth of it."""

# Infeasibility

FAR = KKT_TOLERANCE / POLISH_GOAL
"""Beyond this size of u, what passes for rounding in a constraint exceeds the tolerance."""
ALLOWANCE_MIN_SIZE = 1e-5
"""The size that a constraint's allowance assumes for a smaller u. It leaves 1e-14, which is rounding."""
CONFLICT_MIN_SIZE = 1e-3
"""The size assumed for smaller limits when constraints are tested for a conflict, and for a smaller u after that."""
RECONCILE_FLOOR = 1e-6
"""An entry of u is taken to be at least this share of the largest, since float32 resolves little less."""

# Unboundedness

RAN_OFF = 1e9
"""A search that ends this many times as far out as it began has diverged, as has an objective down by its square."""
WENT_FAR = 1e3
"""A problem with the same curvature this many times as far out as its start is taken for a QP."""
FLAT_CURVATURE = 1e-13
"""An eigenvalue below this share of the largest is zero. A symmetric eigensolver errs by a few roundings of that."""
EIGENVECTOR_ROUNDING = 1e-15
"""Rounding tilts a flat direction towards a curved one by this, divided by the curvature."""
STRAIGHT = 10 * RANK_TOLERANCE
"""A direction that is flat at the answer counts as flat at the start too, up to this curvature."""
MIN_RAY_SLOPE = 1e-8
"""A ray must fall at this share of the gradient. That is clear of the tolerance of the LP that finds it."""
MAX_RAY_SLOPE = 1e-6
"""A steeper slope always counts, however far rounding may have tilted the ray. A smaller gradient may be rounding."""
RAY_LP_TOLERANCE = 1e-10
"""The tightest that HiGHS accepts."""
LOST_GRADIENT = 1e-3
"""A problem that is no QP is searched for a ray only if the error at u is this share of the gradient at the start."""

# Sparse QPs

REGULARIZATION = 1e-7
"""Lets LDLᵀ do without pivoting. It must exceed the error that it causes, which is rounding divided by itself."""
PIVOTED_REGULARIZATION = 1e-12
"""The same for LU with pivoting, whose error is rounding alone. A smaller eigenvalue counts as zero."""
REFINEMENT_GOAL = 2e-15
"""Iterative refinement stops at this backward error, which is the rounding of the residual itself."""
RIGHT_SIDE_FLOOR = 1e-10
"""The size assumed for unknowns that all vanish, as a share of the right side. Regularisation leaves 1e-23 in them."""
SETTLED_STEP = 1e-8
"""If refinement still moves a solution by more of its size, the system has no solution, or is ill-conditioned."""
NO_NULL_COMPONENT = 1e-5
"""A random vector has less than this in a null space only once in as many trials as the reciprocal."""
GAP_TOLERANCE = 1e-8
"""The duality gap beside the objective's terms. Large multipliers can turn a small residual into a large error."""

# Cones

CONE_KINK = 1e-11
"""A scaled slack or multiplier below this is zero. It lies between `POLISH_GOAL` and `KKT_TOLERANCE`."""
CONE_ACCURACY = 1e-11
"""Each entry of Newton's step must be below this share of its error bound, which may be a hundred times the entry."""
FLAT_FACE = 1e-7
"""Closer than this to its flat face, an exponential cone's ratio a / b is beyond what exp can tell from infinity."""
CONE_MIN_SIZE = 1e-5
"""The size assumed for a smaller x, and the share of the objective's size assumed for a smaller gradient."""
GAP_WEIGHT = 1e-3
"""The duality gap sums the errors of all rows, so it may be this much looser than each."""
GAP_OBJECTIVE_FLOOR = 1e-3
"""The gap is measured against at least this share of the objective's size, for an answer at which all terms vanish."""
GAP_PRODUCT_FLOOR = 1e-8
"""And against this share of the largest limit times the largest multiplier, whose rounding spreads to other rows."""
MAX_POLISH_RESIDUAL = 0.1
"""From a worse attempt, Newton's method has the wrong cases for its cones, and another solver is the better bet."""
CHORD_GOAL = 1e-11
"""Chord steps stop at this length. Each gains several digits, so the next would be rounding."""
ROUGH_SOLVE = 1e-6
"""The tolerance of the first conic solve. Polishing supplies the other digits at less cost."""
DEFINITENESS = 1e-6
"""A parameter declared PSD may have eigenvalues this far below zero, as a float32 product R Rᵀ does."""
