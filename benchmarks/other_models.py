"""Models from outside the suite, at full size in bfloat16. Each builder gives a module and its keyword inputs."""

from __future__ import annotations

from typing import Any

import torch
import transformers

hf: Any = transformers
Model = tuple[torch.nn.Module, dict[str, torch.Tensor]]


def language(model: Any, batch: int, length: int) -> Model:
    ids = torch.randint(5, 30000, (batch, length))
    return model.bfloat16().train(), {"input_ids": ids, "labels": ids}


def vision(model: Any, batch: int, side: int = 224, layout: torch.memory_format = torch.channels_last) -> Model:
    pixels = torch.randn(batch, 3, side, side, dtype=torch.bfloat16).contiguous(memory_format=layout)
    inputs = {"pixel_values": pixels, "labels": torch.randint(0, 2, (batch,))}
    return model.to(torch.bfloat16, memory_format=layout).train(), inputs


def roberta() -> Model:
    return language(hf.RobertaForMaskedLM(hf.RobertaConfig(num_hidden_layers=6, max_position_embeddings=514)), 16, 512)


def mobilenet() -> Model:
    return vision(hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config()), 64)


def efficientnet() -> Model:
    config = hf.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, image_size=224, hidden_dim=1280)
    return vision(hf.EfficientNetForImageClassification(config), 64)


def gemma() -> Model:
    config = hf.Gemma2Config(
        vocab_size=64000, hidden_size=1024, intermediate_size=4096, num_hidden_layers=4, head_dim=128, use_cache=False
    )
    return language(hf.Gemma2ForCausalLM(config), 8, 1024)


def phi() -> Model:
    return language(hf.PhiForCausalLM(hf.PhiConfig(num_hidden_layers=4, use_cache=False)), 8, 1024)


def electra() -> Model:
    return language(hf.ElectraForMaskedLM(hf.ElectraConfig()), 64, 256)


def poolformer() -> Model:
    return vision(hf.PoolFormerForImageClassification(hf.PoolFormerConfig()), 64)


def dinov2() -> Model:
    config = hf.Dinov2Config(num_hidden_layers=6, use_swiglu_ffn=True)
    return vision(hf.Dinov2ForImageClassification(config), 64, layout=torch.contiguous_format)


TUNED_ON = {builder.__name__: builder for builder in (roberta, mobilenet, efficientnet, gemma)}
KEPT_ASIDE = {builder.__name__: builder for builder in (phi, electra, poolformer, dinov2)}
