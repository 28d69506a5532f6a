"""Linear algebra. A matrix is the last two axes of a tensor, and any axes before them are a batch."""

from karush.core.arrays import Axes, Tensor
from karush.core.ops import elementwise, reductions
from karush.core.ops.conversion import namespace_of, promote, promote_pair


def matrix_transpose(x: Tensor) -> Tensor:
    """The transpose, from (..., m, n) to (..., n, m)."""
    return namespace_of(x).matrix_transpose(x)


def diagonal(x: Tensor) -> Tensor:
    """The diagonal, from (..., n, n) to (..., n)."""
    return namespace_of(x).diagonal(x)


def diag_embed(x: Tensor) -> Tensor:
    """The diagonal matrix of a vector, from (..., n) to (..., n, n)."""
    return namespace_of(x).diag_embed(x)


def tril(x: Tensor) -> Tensor:
    """The lower triangle with the diagonal, and zeros above."""
    return namespace_of(x).tril(x)


def triu(x: Tensor) -> Tensor:
    """The upper triangle with the diagonal, and zeros below."""
    return namespace_of(x).triu(x)


def inv(x: Tensor) -> Tensor:
    """The inverse of (..., n, n)."""
    return namespace_of(x).inv(x)


def cholesky(x: Tensor) -> Tensor:
    """The lower triangular L with L Lᵀ = x, for a symmetric positive definite (..., n, n)."""
    return namespace_of(x).cholesky(x)


def eigh(x: Tensor) -> tuple[Tensor, Tensor]:
    """The ascending eigenvalues (..., n) of a symmetric (..., n, n), and its eigenvectors as columns."""
    return namespace_of(x).eigh(x)


def slogdet(x: Tensor) -> tuple[Tensor, Tensor]:
    """The sign of the determinant of (..., n, n), and the logarithm of its absolute value."""
    return namespace_of(x).slogdet(x)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product. As in NumPy, either side may be a vector."""
    a, b = promote_pair(a, b)
    return namespace_of(a).matmul(a, b)


def solve(a: Tensor, b: Tensor) -> Tensor:
    """The solution x of a x = b, for `a` of the shape (..., n, n) and `b` of (..., n, k). `b` is never a vector."""
    a, b = promote_pair(a, b)
    return namespace_of(a).solve(a, b)


def solve_triangular(matrix: Tensor, right: Tensor, upper: bool) -> Tensor:
    """As `solve`, but reads only the upper or the lower triangle of `matrix`."""
    return namespace_of(matrix).solve_triangular(matrix, right, upper)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`x @ weight + bias`, fused where the framework can. All three must be in one framework and dtype.

    Args:
        x: The shape (m, k).
        weight: The shape (k, n).
        bias: Any shape that broadcasts to (m, n).
    """
    return namespace_of(x).linear(x, weight, bias)


def einsum(subscripts: str, *operands: Tensor) -> Tensor:
    """A sum of products in Einstein's notation, such as "bij,bj->bi"."""
    promoted = promote(operands)
    return namespace_of(promoted[0]).einsum(subscripts, *promoted)


def vecdot(a: Tensor, b: Tensor, axis: int = -1) -> Tensor:
    """The inner product along `axis`."""
    return reductions.sum(elementwise.multiply(a, b), axis)


def vector_norm(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The Euclidean norm over `axis`. It has no derivative at 0."""
    return elementwise.sqrt(reductions.sum(elementwise.square(x), axis, keepdims))
