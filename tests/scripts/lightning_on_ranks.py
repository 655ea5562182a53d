"""python lightning_on_ranks.py trainer|fabric DEVICES FILE"""

import sys

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        self.seen = set()

    def forward(self, x):
        guess = self.layers(x)
        self.seen.add((guess.device.type, guess.dtype))
        return (guess - x[:, :1]).square().mean()

    def training_step(self, x):
        self.log("loss", loss := self(x), sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def train(way, devices, accelerator="tpu"):
    model, options = Model(), {"accelerator": accelerator, "devices": devices, "precision": "bf16-mixed"}
    loader = torch.utils.data.DataLoader(torch.randn(8, 8), 8 // devices)
    if way == "trainer":
        lightning.Trainer(**options, max_epochs=5, logger=False, enable_checkpointing=False).fit(model, loader)
    else:
        fabric = lightning.Fabric(**options)
        fabric.launch()
        (wrapped, optimizer), loader = (
            fabric.setup(model, model.configure_optimizers()),
            fabric.setup_dataloaders(loader),
        )
        for x in [*loader] * 5:
            fabric.backward(wrapped(x))
            optimizer.step()
            optimizer.zero_grad()
    assert model.seen == {(accelerator, torch.bfloat16)}
    return model.cpu().state_dict()


if __name__ == "__main__":
    weights = train(sys.argv[1], int(sys.argv[2]))
    if torch.distributed.get_rank() == 0:
        torch.save(weights, sys.argv[3])
