"""Operations on each entry. Two arguments are broadcast against each other, and promoted to one dtype."""

from karush.core.arrays import Tensor
from karush.core.ops.conversion import asarray, is_tensor, namespace_of, promote_pair


def abs(x: Tensor) -> Tensor:
    """|x|."""
    return namespace_of(x).abs(x)


def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1, by the sign of x."""
    return namespace_of(x).sign(x)


def floor(x: Tensor) -> Tensor:
    """The largest whole number that is at most x."""
    return namespace_of(x).floor(x)


def ceil(x: Tensor) -> Tensor:
    """The smallest whole number that is at least x."""
    return namespace_of(x).ceil(x)


def round(x: Tensor) -> Tensor:
    """The nearest whole number. A half goes to the even one."""
    return namespace_of(x).round(x)


def exp(x: Tensor) -> Tensor:
    """The exponential of x."""
    return namespace_of(x).exp(x)


def expm1(x: Tensor) -> Tensor:
    """exp(x) - 1, without the loss of digits near 0."""
    return namespace_of(x).expm1(x)


def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return namespace_of(x).log(x)


def log1p(x: Tensor) -> Tensor:
    """log(1 + x), without the loss of digits near 0."""
    return namespace_of(x).log1p(x)


def sqrt(x: Tensor) -> Tensor:
    """The square root."""
    return namespace_of(x).sqrt(x)


def square(x: Tensor) -> Tensor:
    """x²."""
    return namespace_of(x).square(x)


def sin(x: Tensor) -> Tensor:
    """The sine of an angle in radians."""
    return namespace_of(x).sin(x)


def cos(x: Tensor) -> Tensor:
    """The cosine of an angle in radians."""
    return namespace_of(x).cos(x)


def tan(x: Tensor) -> Tensor:
    """The tangent of an angle in radians."""
    return namespace_of(x).tan(x)


def asin(x: Tensor) -> Tensor:
    """The inverse sine, in [-π/2, π/2]."""
    return namespace_of(x).asin(x)


def acos(x: Tensor) -> Tensor:
    """The inverse cosine, in [0, π]."""
    return namespace_of(x).acos(x)


def atan(x: Tensor) -> Tensor:
    """The inverse tangent, in [-π/2, π/2]."""
    return namespace_of(x).atan(x)


def sinh(x: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return namespace_of(x).sinh(x)


def cosh(x: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    return namespace_of(x).cosh(x)


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return namespace_of(x).tanh(x)


def asinh(x: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""
    return namespace_of(x).asinh(x)


def sigmoid(x: Tensor) -> Tensor:
    """The logistic function, 1 / (1 + exp(-x))."""
    return namespace_of(x).sigmoid(x)


def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    return namespace_of(x).softplus(x)


def relu(x: Tensor) -> Tensor:
    """max(x, 0)."""
    return namespace_of(x).relu(x)


def silu(x: Tensor) -> Tensor:
    """x sigmoid(x)."""
    return namespace_of(x).silu(x)


def lgamma(x: Tensor) -> Tensor:
    """log |Γ(x)|."""
    return namespace_of(x).lgamma(x)


def digamma(x: Tensor) -> Tensor:
    """The derivative of `lgamma`."""
    return namespace_of(x).digamma(x)


def erf(x: Tensor) -> Tensor:
    """The error function."""
    return namespace_of(x).erf(x)


def erfc(x: Tensor) -> Tensor:
    """1 - erf(x), without the loss of digits for large x."""
    return namespace_of(x).erfc(x)


def ndtri(x: Tensor) -> Tensor:
    """The quantile function of the standard normal distribution."""
    return namespace_of(x).ndtri(x)


def isfinite(x: Tensor) -> Tensor:
    """Whether x is neither infinite nor NaN."""
    return namespace_of(x).isfinite(x)


def isnan(x: Tensor) -> Tensor:
    """Whether x is NaN."""
    return namespace_of(x).isnan(x)


def logical_not(x: Tensor) -> Tensor:
    """The negation of a boolean."""
    return namespace_of(x).logical_not(x)


def add(a: Tensor, b: Tensor) -> Tensor:
    """a + b."""
    a, b = promote_pair(a, b)
    return namespace_of(a).add(a, b)


def subtract(a: Tensor, b: Tensor) -> Tensor:
    """a - b."""
    a, b = promote_pair(a, b)
    return namespace_of(a).subtract(a, b)


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """a b."""
    a, b = promote_pair(a, b)
    return namespace_of(a).multiply(a, b)


def divide(a: Tensor, b: Tensor) -> Tensor:
    """a / b."""
    a, b = promote_pair(a, b)
    return namespace_of(a).divide(a, b)


def pow(a: Tensor, b: Tensor) -> Tensor:
    """a to the power b."""
    a, b = promote_pair(a, b)
    return namespace_of(a).pow(a, b)


def maximum(a: Tensor, b: Tensor) -> Tensor:
    """The larger of a and b."""
    a, b = promote_pair(a, b)
    return namespace_of(a).maximum(a, b)


def minimum(a: Tensor, b: Tensor) -> Tensor:
    """The smaller of a and b."""
    a, b = promote_pair(a, b)
    return namespace_of(a).minimum(a, b)


def atan2(a: Tensor, b: Tensor) -> Tensor:
    """The angle of the point (b, a), in [-π, π]."""
    a, b = promote_pair(a, b)
    return namespace_of(a).atan2(a, b)


def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    """log(exp(a) + exp(b)), without overflow."""
    a, b = promote_pair(a, b)
    return namespace_of(a).logaddexp(a, b)


def xlogy(a: Tensor, b: Tensor) -> Tensor:
    """a log(b), which is 0 where a is 0."""
    a, b = promote_pair(a, b)
    return namespace_of(a).xlogy(a, b)


def equal(a: Tensor, b: Tensor) -> Tensor:
    """Whether a equals b."""
    a, b = promote_pair(a, b)
    return namespace_of(a).equal(a, b)


def not_equal(a: Tensor, b: Tensor) -> Tensor:
    """Whether a differs from b."""
    a, b = promote_pair(a, b)
    return namespace_of(a).not_equal(a, b)


def logical_and(a: Tensor, b: Tensor) -> Tensor:
    """Whether both booleans hold."""
    a, b = promote_pair(a, b)
    return namespace_of(a).logical_and(a, b)


def logical_or(a: Tensor, b: Tensor) -> Tensor:
    """Whether either boolean holds."""
    a, b = promote_pair(a, b)
    return namespace_of(a).logical_or(a, b)


def clip(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    """`x` limited to the range from `min` to `max`. A limit of None leaves that side open."""
    if min is None and max is None:
        return x
    return namespace_of(x).clip(x, min, max)


def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a` where `condition` holds, else `b`. A NaN derivative leaks from either, so make both finite.

    Example:
        >>> import numpy as np
        >>> from karush import ops
        >>> ops.where(np.array([True, False]), 1.0, np.array([5.0, 6.0])).tolist()
        [1.0, 6.0]
    """
    if is_tensor(condition) and not is_tensor(a) and not is_tensor(b):
        a = asarray(a, condition, "float64")
    a, b = promote_pair(a, b)
    namespace = namespace_of(a)
    if namespace_of(condition) is not namespace:
        condition = asarray(condition, a, "bool")
    return namespace.where(condition, a, b)
