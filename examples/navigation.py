"""MAML for reinforcement learning: a point learns to reach a goal that it is not told (Finn et al. 2017).

maml train --config-dir examples/configs task=navigation
"""

import torch
from torch import Tensor, nn

import maml
from maml.data import Episodes

HORIZON, DISCOUNT = 100, 0.99
# For each update, in training and in a test.
ROLLOUTS = {True: 20, False: 40}


class Goals:
    """The source of tasks. A task has no examples, only a goal, and its data comes from rollouts."""

    def sample(self, tasks: int, generator: torch.Generator) -> Episodes:
        goals = torch.rand(tasks, 2, generator=generator) - 0.5
        return Episodes(goals, goals)


class GaussianPolicy(nn.Module):
    def __init__(self, width: int = 100) -> None:
        super().__init__()
        hidden = nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        self.mean, self.log_std = nn.Sequential(*hidden, nn.Linear(width, 2)), nn.Parameter(torch.zeros(2))

    def log_density(self, positions: Tensor, actions: Tensor) -> Tensor:
        return -(((actions - self.mean(positions)) / self.log_std.exp()).square() / 2 + self.log_std).sum(-1)


@torch.no_grad()
def roll_out(policy: GaussianPolicy, goal: Tensor) -> tuple[Tensor, ...]:
    """Positions, actions, rewards, and whether the episode still ran. Each is (time, rollouts, ...)."""
    noise = torch.randn(HORIZON, ROLLOUTS[policy.training], 2).to(goal) * policy.log_std.exp()
    position, running, history = torch.zeros_like(noise[0]), torch.ones_like(noise[0, :, 0]), []
    for jitter in noise:
        action = policy.mean(position) + jitter
        reached = position + 0.1 * action.clamp(-1, 1)
        history.append((position, action, -(reached - goal).norm(dim=-1) * running, running))
        position, running = reached, running * ((reached - goal).abs().amax(-1) >= 0.01)
    return tuple(map(torch.stack, zip(*history, strict=True)))


@torch.no_grad()
def advantages(positions: Tensor, rewards: Tensor, running: Tensor) -> Tensor:
    """Discounted returns less a linear baseline, standardised, as weights of a mean over the steps."""
    time = torch.arange(HORIZON).to(rewards)
    returns = (DISCOUNT ** (time - time[:, None])).triu() @ rewards
    powers = ((time[:, None] / HORIZON) ** torch.arange(4).to(time))[:, None].expand(-1, rewards.shape[1], -1)
    features = (torch.cat([positions, positions.square(), powers], -1) * running[..., None]).flatten(0, 1)
    fit = torch.linalg.solve(
        features.T @ features + 1e-3 * torch.eye(8).to(time), features.T @ returns.flatten()
    )
    excess, share = returns - (features @ fit).view_as(returns), running / running.sum()
    excess = excess - (share * excess).sum()
    return share * excess / ((share * excess.square()).sum().sqrt() + 1e-8)


def surrogate(log_density: Tensor, when_sampled: Tensor, weights: Tensor) -> Tensor:
    """A ratio, unlike the bare logarithm, also tells the meta-gradient how the rollouts follow the policy."""
    return -((log_density - when_sampled).exp() * weights).sum()


def policy_loss(policy: GaussianPolicy, goal: Tensor) -> tuple[Tensor, Tensor]:
    positions, actions, rewards, running = roll_out(policy, goal)
    log_density, mean_return = policy.log_density(positions, actions), rewards.sum(0).mean()
    loss = surrogate(log_density, log_density.detach(), advantages(positions, rewards, running))
    # The surrogate's own value is always 0, so the logs get that of the return.
    return loss - loss.detach() - mean_return, mean_return


policy_gradient = maml.Objective(policy_loss, side_effects=True)


def mean_return(outputs: Tensor, goal: Tensor) -> Tensor:
    return outputs


class HalvedAfterFirst:
    """An update rule: the authors' tests halve the rate after the first update."""

    def init(self, params: dict[str, Tensor]) -> float:
        return 1.0

    def update(
        self, grads: dict[str, Tensor], state: float, params: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], float]:
        return {name: state * grad for name, grad in grads.items()}, 0.5
