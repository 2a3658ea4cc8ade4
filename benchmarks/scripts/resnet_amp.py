"""ResNet-50 in float16, with a GradScaler and a DataLoader."""

import torch
import torchvision

assert torch.cuda.is_available(), "this needs a GPU"
model = torchvision.models.resnet50().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
scaler = torch.amp.GradScaler(init_scale=256.0)
batch = torch.randn(128, 3, 224, 224).pin_memory(), torch.randint(1000, (128,)).pin_memory()
for images, labels in torch.utils.data.DataLoader([batch] * 100_000, batch_size=None):
    images, labels = images.cuda(non_blocking=True), labels.cuda(non_blocking=True)
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
