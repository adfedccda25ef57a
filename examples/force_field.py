"""Force matching on generated molecules, whose numbers of atoms and edges vary from batch to batch.

A force is the gradient of an energy, so its loss needs a second derivative. `maml.compile` replays only
shapes that recur, so each batch is padded to one of three sizes. That changes no loss and no gradient.

    python examples/force_field.py
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import maml

ELEMENTS, CUTOFF, MOLECULES = 3, 1.8, 4
# The numbers of atoms and of edges. The last pair holds any batch that `draw` makes.
SIZES = ((40, 256), (56, 384), (66, 1024))


class Batch(NamedTuple):
    """Several molecules as one graph."""

    elements: Tensor  # (atoms,)
    positions: Tensor  # (atoms, 3)
    edges: Tensor  # (2, edges): the sender and the receiver
    forces: Tensor  # (atoms, 3)
    real: Tensor  # (atoms,): 1 for an atom, 0 for padding


def lengths(positions: Tensor, edges: Tensor) -> Tensor:
    return (positions[edges[0]] - positions[edges[1]]).norm(dim=1)


def fade(length: Tensor) -> Tensor:
    """Falls smoothly to zero at the cutoff, so that an edge appears without a jump in the forces."""
    return (1 - (length / CUTOFF).square()).relu().square()


def forces_of(energy: Callable[[Tensor], Tensor], positions: Tensor) -> Tensor:
    positions = positions.detach().requires_grad_()
    return -torch.autograd.grad(energy(positions), positions, create_graph=True)[0]


def draw() -> Batch:
    """Clusters of 4 to 16 atoms on a shaken lattice, with the forces of a Morse potential."""
    lattice = torch.cartesian_prod(*[torch.arange(3.0)] * 3)
    counts = torch.randint(4, 17, (MOLECULES,))
    sites = torch.cat([lattice[torch.randperm(len(lattice))[:count]] for count in counts])
    positions, elements = sites + 0.3 * torch.rand(sites.shape), torch.randint(ELEMENTS, (len(sites),))
    molecule = torch.repeat_interleave(counts)
    near = (torch.cdist(positions, positions) < CUTOFF) & (molecule[:, None] == molecule)
    edges = near.fill_diagonal_(False).nonzero().T

    def morse(positions: Tensor) -> Tensor:
        length, rest = lengths(positions, edges), 0.9 + 0.1 * elements[edges].sum(0)
        return (fade(length) * ((1 - (rest - length).exp()).square() - 1)).sum()

    return Batch(elements, positions, edges, forces_of(morse, positions).detach(), torch.ones(len(sites)))


def pad(batch: Batch) -> Batch:
    """To the first size that leaves two spare atoms. Spare edges join those, and reach no real atom."""
    atoms, edges = len(batch.elements), batch.edges.shape[1]
    more_atoms, more_edges = next((a - atoms, e - edges) for a, e in SIZES if a >= atoms + 2 and e >= edges)
    # Spare atoms lie apart, as a length has a kink at zero.
    spare_positions = torch.arange(more_atoms).to(batch.positions)[:, None].expand(-1, 3)
    spare_edges = batch.edges.new_tensor([[atoms], [atoms + 1]]).expand(-1, more_edges)
    return Batch(
        F.pad(batch.elements, (0, more_atoms)),
        torch.cat((batch.positions, spare_positions)),
        torch.cat((batch.edges, spare_edges), dim=1),
        F.pad(batch.forces, (0, 0, 0, more_atoms)),
        F.pad(batch.real, (0, more_atoms)),
    )


class Energy(nn.Module):
    """One round of messages, each weighted by a learnt function of its edge's length."""

    def __init__(self, width: int = 32, centres: int = 12) -> None:
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.5, CUTOFF, centres))
        self.embedding = nn.Embedding(ELEMENTS, width)
        self.filter = nn.Sequential(nn.Linear(centres, width), nn.SiLU(), nn.Linear(width, width))
        self.head = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1, bias=False))

    def forward(self, elements: Tensor, positions: Tensor, edges: Tensor) -> Tensor:
        length, features = lengths(positions, edges)[:, None], self.embedding(elements)
        weights = self.filter((-10 * (length - self.centres).square()).exp()) * fade(length)
        return self.head(features.index_add(0, edges[1], weights * features[edges[0]])).sum()


def force_loss(model: Energy, batch: Batch) -> Tensor:
    """The mean over the real atoms. Their number is a tensor, as each new `int` would be recorded anew."""
    forces = forces_of(lambda positions: model(batch.elements, positions, batch.edges), batch.positions)
    return ((forces - batch.forces).square().sum(1) * batch.real).sum() / batch.real.sum()


def main(steps: int = 1000) -> list[float]:
    """Returns the loss on held-out molecules, before and after training."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Energy().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    def on_device(batch: Batch) -> Batch:
        return Batch(*(tensor.to(device) for tensor in batch))

    def backward(batch: Batch) -> None:
        force_loss(model, batch).backward()

    # On a CPU, so short a run would not repay Inductor's builds.
    compiled = maml.compile(backward, backend="auto" if device == "cuda" else "graph")
    held_out = on_device(draw())
    before = force_loss(model, held_out).item()
    for _ in range(steps):
        optimizer.zero_grad()
        compiled(on_device(pad(draw())))
        optimizer.step()
    after = force_loss(model, held_out).item()
    print(f"Loss on held-out molecules: {before:.3g} at first, {after:.3g} after {steps} steps")
    return [before, after]


if __name__ == "__main__":
    main()
