"""An image classifier from torchvision, under autocast."""

import argparse

import torch
import torchvision

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--batch", type=int, default=64)
parser.add_argument("--channels-last", action="store_true")
parser.add_argument("--float32", action="store_true")
parser.add_argument("--compile", action="store_true")
args = parser.parse_args()

layout = torch.channels_last if args.channels_last else torch.contiguous_format
model = torchvision.models.get_model(args.model).to("cuda", memory_format=layout)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
if args.compile:
    model = torch.compile(model)
images = torch.randn(args.batch, 3, 224, 224, device="cuda").contiguous(memory_format=layout)
labels = torch.randint(1000, (args.batch,), device="cuda")
for _ in range(100_000):
    with torch.autocast("cuda", torch.bfloat16, enabled=not args.float32):
        loss = criterion(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
