"""A U-Net that segments images, under Lightning in float16."""

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTHS = (64, 128, 256, 512)


def block(given: int, made: int) -> nn.Module:
    first, second = nn.Conv2d(given, made, 3, padding=1), nn.Conv2d(made, made, 3, padding=1)
    return nn.Sequential(first, nn.GroupNorm(8, made), nn.SiLU(), second, nn.GroupNorm(8, made), nn.SiLU())


class UNet(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(block, (3, *WIDTHS), WIDTHS))
        self.up = nn.ModuleList(block(3 * width, width) for width in WIDTHS[-2::-1])
        self.head = nn.Conv2d(WIDTHS[0], 21, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for layer in self.down[1:]:
            skips.append(layer(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for layer in self.up:
            x = layer(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-4)


batch = torch.randn(16, 3, 256, 256).pin_memory(), torch.randint(21, (16, 256, 256)).pin_memory()
trainer = lightning.Trainer(
    accelerator="gpu", devices=1, precision="16-mixed", max_epochs=1, logger=False, enable_checkpointing=False
)
trainer.fit(UNet(), torch.utils.data.DataLoader([batch] * 100_000, batch_size=None))
