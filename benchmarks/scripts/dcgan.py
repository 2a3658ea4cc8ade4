"""A GAN in float32, with two optimizers."""

import torch
from torch import nn

WIDTHS = (512, 256, 128, 64)
up: list[nn.Module] = [nn.ConvTranspose2d(100, 512, 4, bias=False), nn.BatchNorm2d(512), nn.ReLU(True)]
down: list[nn.Module] = [nn.Conv2d(512, 1, 4, bias=False), nn.Flatten(0)]
for wide, narrow in zip(WIDTHS, WIDTHS[1:], strict=False):
    up += [nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False), nn.BatchNorm2d(narrow), nn.ReLU(True)]
    down[:0] = [nn.Conv2d(narrow, wide, 4, 2, 1, bias=False), nn.BatchNorm2d(wide), nn.LeakyReLU(0.2, True)]
maker = nn.Sequential(*up, nn.ConvTranspose2d(64, 3, 4, 2, 1, bias=False), nn.Tanh()).cuda()
judge = nn.Sequential(nn.Conv2d(3, 64, 4, 2, 1, bias=False), nn.LeakyReLU(0.2, True), *down).cuda()
for_maker, for_judge = (torch.optim.Adam(net.parameters(), 2e-4, (0.5, 0.999)) for net in (maker, judge))
loss_of = nn.BCEWithLogitsLoss()
real, ones = torch.randn(1024, 3, 64, 64, device="cuda"), torch.ones(1024, device="cuda")
for _ in range(100_000):
    fake = maker(torch.randn(1024, 100, 1, 1, device="cuda"))
    for_judge.zero_grad()
    (loss_of(judge(real), ones) + loss_of(judge(fake.detach()), 1 - ones)).backward()
    for_judge.step()
    for_maker.zero_grad()
    loss_of(judge(fake), ones).backward()
    for_maker.step()
