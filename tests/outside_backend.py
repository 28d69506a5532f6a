"""A backend from outside Karush, which implements only the required part of `Backend`.

It wraps torch. Its tensors have a class of their own, so that the built-in torch backend never serves them.
"""

from types import SimpleNamespace

import numpy as np
import torch

import karush as ks
from karush.backends.torch import ops as torch_ops
from karush.core.optimizer import Updater


class Tensor(torch.Tensor):
    pass


def own(x):
    return x if isinstance(x, Tensor) else x.as_subclass(Tensor)


def owning(function):
    return lambda *arguments: own(function(*arguments))


def gradient_edge(x):
    with torch.enable_grad():
        return torch.autograd.graph.GradientEdge(*x.as_subclass(torch.Tensor).grad_fn.next_functions[0])


def derivatives(value, inputs, cotangent=None):
    if not value.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    # Given tensors of a subclass, torch would drop that class from all that the backward pass computes.
    output, *edges = map(gradient_edge, (value, *inputs))
    cotangent = torch.ones_like(value) if cotangent is None else cotangent
    found = torch.autograd.grad([output], edges, [cotangent], create_graph=True, allow_unused=True)
    return [torch.zeros_like(x) if each is None else own(each) for each, x in zip(found, inputs, strict=True)]


class WithPullback(torch.autograd.Function):
    @staticmethod
    def forward(ctx, pullback, value, *saved):
        output = value.clone()
        ctx.pullback = pullback
        ctx.save_for_backward(output, *saved)
        return output

    @staticmethod
    def backward(ctx, cotangent):
        output, *saved = map(own, ctx.saved_tensors)
        wanted = [index for index, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed]
        found = dict(zip(wanted, ctx.pullback(output, own(cotangent), saved, wanted), strict=False))
        return None, None, *(found.get(index) for index in range(len(saved)))


class Descent(Updater):
    def __init__(self, backend, settings, variables, combine):
        self.backend = backend
        self.settings = settings
        self.variables = variables
        self.combine = combine or list
        self.load_state([np.zeros(()), *(np.zeros((2, *x.shape)) for x in variables)])

    def descend(self, loss, rate=None):
        value, extra = loss()
        gradients = [ks.ops.to_numpy(x) for x in self.combine(derivatives(value, self.variables))]
        norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients))
        limit = self.settings.clip_norm
        scale = limit / norm if limit and norm > limit else 1
        rate = self.settings.learning_rate if rate is None else rate
        self.count += 1
        for variable, gradient, moments in zip(self.variables, gradients, self.moments, strict=True):
            decayed = ks.ops.to_numpy(variable) * (1 - rate * self.settings.weight_decay)
            self.backend.assign(variable, decayed - rate * self.direction(scale * gradient, moments))
        return extra

    def direction(self, gradient, moments):
        if self.settings.name == "sgd":
            return gradient
        if self.settings.name == "adam":
            moments[0] = 0.9 * moments[0] + 0.1 * gradient
            moments[1] = 0.999 * moments[1] + 0.001 * gradient**2
            return moments[0] / (1 - 0.9**self.count) / (np.sqrt(moments[1] / (1 - 0.999**self.count)) + 1e-8)
        old, new = (1, 1) if self.settings.name == "adagrad" else (0.99, 0.01)
        moments[1] = old * moments[1] + new * gradient**2
        return gradient / (np.sqrt(moments[1]) + 1e-8)

    def state(self):
        return [np.array(x) for x in (self.count, *self.moments)]

    def load_state(self, state):
        self.count, *self.moments = (np.array(x) for x in state)


class Outside(ks.Backend):
    name = "outside"
    ops = SimpleNamespace(
        **vars(torch_ops) | {name: owning(getattr(torch_ops, name)) for name in ("asarray", "full", "arange")}
    )

    def tensor(self, value, dtype=None):
        if isinstance(value, Tensor):
            return self.ops.asarray(value, value, dtype)
        return own(torch.tensor(np.array(value, dtype)))

    def variable(self, value, trainable=True, device=None):
        return self.tensor(value).requires_grad_(trainable)

    def assign(self, variable, value):
        variable.data = self.ops.asarray(value, variable, None).detach().clone()

    def gradients(self, loss, variables):
        value = loss()
        return value, derivatives(value, variables)

    def vjp(self, function, inputs, cotangent):
        with torch.enable_grad():
            watched = [x.clone() if x.requires_grad else x.detach().requires_grad_() for x in inputs]
            return derivatives(function(*watched), watched, cotangent)

    def with_pullback(self, value, inputs, pullback, constants, on_host=None):
        return WithPullback.apply(pullback, value.detach(), *inputs, *(x.detach() for x in constants))

    def updater(self, optimizer, variables, combine=None):
        return Descent(self, optimizer, variables, combine)


SPEC = ks.Spec("backend", "outside", Outside, requires=["outside_backend", "torch"])
