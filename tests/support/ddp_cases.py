"""What two processes do with a model in DistributedDataParallel, or one with all the data."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import maml
from tests.support.meta_oracle import Wired, assert_batched
from tests.support.own_parts import Gated


def prepared(processes, options, norm):
    """The model, wrapped if there are several processes, and a function that picks this one's tasks."""
    generator = torch.Generator().manual_seed(0)

    def draw(*size):
        return torch.randn(size, dtype=torch.float64, generator=generator)

    body = nn.Sequential(nn.Linear(3, 4), norm(4), nn.Tanh())
    model = Wired(lambda self, x: self.head(self.body(x)), body=body, head=nn.Linear(4, 1)).double()
    for parameter in model.parameters():
        parameter.data = draw(*parameter.shape)
    if options.get("find_unused_parameters"):
        model.unused = nn.Parameter(torch.ones(1).double())
    if processes.count > 1:
        model = DistributedDataParallel(model, **options)
    return model, lambda *size: draw(4, *size)[processes.share(4).rows]


def descend(parameters):
    """Two steps are taken, since the wrapper behaves otherwise in its first."""
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.data -= 0.1 * gradient
        parameter.grad = None
    return gradients


def learner_steps(processes, algorithm, options):
    model, draw = prepared(processes, options, nn.BatchNorm1d)
    learner, steps = maml.MetaLearner(model, algorithm, inner_lr=0.1, inner_steps=2), []
    with maml.Policy() as policy:
        for _ in range(2):
            support, query = ((draw(5, 3), draw(5, 1)) for _ in range(2))
            if processes.first:  # Evaluating involves no other process.
                learner.evaluate(F.mse_loss, support, query)
            learner.backward(F.mse_loss, support, query)
            steps.append(descend(list(learner.parameters())))
    assert_batched(policy)
    return steps, [buffer.clone() for buffer in learner.buffers()]


def learnt_rate(processes, options):
    model, draw = prepared(processes, options, nn.LayerNorm)
    raw, steps = torch.tensor(-2.0, dtype=torch.float64, requires_grad=True), []
    for _ in range(2):
        support, query = ((draw(5, 3), draw(5, 1)) for _ in range(2))
        maml.meta_backward(model, F.mse_loss, support, query, lr=raw.exp())
        steps.append(descend([raw, *model.parameters()]))
    return steps


def own_rule(processes, options, in_learner):
    model, draw = prepared(processes, options, nn.LayerNorm)
    rule, steps = Gated().double(), []
    rule.gate.data.fill_(0.5)
    learner = maml.MetaLearner(model, inner_lr=0.1, optimizer=rule)
    for _ in range(2):
        support, query = ((draw(5, 3), draw(5, 1)) for _ in range(2))
        if in_learner:
            learner.loss(F.mse_loss, support, query).backward()
        else:
            maml.meta_backward(model, F.mse_loss, support, query, lr=0.1, optimizer=rule)
        steps.append(descend(list(learner.parameters())))
    return steps


def penalty_alone(processes, options):
    model, draw = prepared(processes, options, nn.LayerNorm)
    steps = []
    for critic in (model, lambda x: 2 * model(x)):
        maml.gradient_penalty(critic, draw(3), kind="r1").backward()
        steps.append(descend(list(model.parameters())))
    return steps
