"""A recommender in the manner of DLRM, on made-up clicks. On a chip with SparseCores, its lookups go to those.

torchtpu rehearse --target v5p-8 examples/dlrm.py
"""

import torch
from torch import Tensor, nn

TABLES, ROWS, WIDTH, DENSE, BATCH, BAG = 3, 20_000, 32, 13, 512, 4


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(ROWS, WIDTH, mode="sum", sparse=True) for _ in range(TABLES))
        self.bottom = nn.Sequential(nn.Linear(DENSE, 64), nn.ReLU(), nn.Linear(64, WIDTH))
        self.top = nn.Sequential(nn.Linear(WIDTH + (TABLES + 1) ** 2, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        own = self.bottom(dense)
        features = torch.stack([own, *(table(ids[i]) / BAG for i, table in enumerate(self.tables))], 1)
        return self.top(torch.cat([own, (features @ features.mT).flatten(1) / WIDTH], 1)).squeeze(1)


def train(device: str, steps: int) -> tuple[Recommender, list[float]]:
    torch.manual_seed(0)
    model = Recommender().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for _ in range(steps):
        dense, ids = torch.randn(BATCH, DENSE), torch.randint(ROWS, (TABLES, BATCH, BAG))
        clicks = (dense[:, 0] > dense[:, 1]).float()
        loss = nn.functional.binary_cross_entropy_with_logits(
            model(dense.to(device), ids.to(device)), clicks.to(device)
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


if __name__ == "__main__":
    print("losses:", *(f"{loss:.3f}" for loss in train("tpu", 30)[1][::5]))
