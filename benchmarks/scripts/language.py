"""A transformers model with its own loss, in a plain loop."""

import argparse

import torch
import transformers as hf

parser = argparse.ArgumentParser()
parser.add_argument("model", choices=["roberta", "mixtral", "t5", "whisper", "lora"])
parser.add_argument("--batch", type=int, default=16)
parser.add_argument("--compile", action="store_true")
args = parser.parse_args()

ids = torch.randint(3, 30000, (args.batch, 512), device="cuda")
batch = {"input_ids": ids, "labels": ids}
with torch.device("cuda"):
    if args.model == "roberta":
        model = hf.RobertaForMaskedLM(hf.RobertaConfig(num_hidden_layers=6, max_position_embeddings=514))
    elif args.model == "mixtral":
        sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4}
        model = hf.MixtralForCausalLM(hf.MixtralConfig(num_hidden_layers=4, use_cache=False, **sizes)).bfloat16()
    elif args.model == "t5":
        model = hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0))
        batch["labels"] = ids[:, :128].contiguous()
    elif args.model == "whisper":
        model = hf.WhisperForConditionalGeneration(hf.WhisperConfig())
        batch = {"input_features": torch.randn(args.batch, 80, 3000), "labels": ids[:, :96].contiguous()}
    else:
        import peft

        sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
        base = hf.Qwen2ForCausalLM(hf.Qwen2Config(num_hidden_layers=8, vocab_size=32000, use_cache=False, **sizes))
        model = peft.get_peft_model(base.bfloat16(), peft.LoraConfig(r=16, target_modules="all-linear"))
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-5)
if args.compile:
    model = torch.compile(model)
model.train()
for _ in range(100_000):
    with torch.autocast("cuda", torch.bfloat16, enabled=args.model != "mixtral"):
        loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
