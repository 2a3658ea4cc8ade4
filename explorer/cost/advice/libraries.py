"""Turns advice about a line inside a library into the setting that reaches it."""

from __future__ import annotations

import itertools
from dataclasses import replace
from pathlib import PurePath

from explorer.cost.advice.item import Advice
from explorer.graph.origin import Origin
from explorer.step.usage import Usage

_TRAINER = "With Trainer, set `{}` in TrainingArguments."
_ACCUMULATE = "per_device_train_batch_size` and `gradient_accumulation_steps"
# By the library whose loop runs the step, and then by pattern.
_LOOP_SETTINGS = {
    "transformers": {
        "compile": _TRAINER.format("torch_compile=True"),
        "launches": _TRAINER.format('torch_compile_mode="reduce-overhead"'),
        "autocast": _TRAINER.format("bf16=True` or `fp16=True"),
        "tf32": _TRAINER.format("tf32=True"),
        "optimizer": _TRAINER.format('optim="adamw_torch_fused"'),
        "loader": _TRAINER.format("dataloader_num_workers"),
        "batch upload": _TRAINER.format('accelerator_config={"non_blocking": True}'),
        "checkpoint": _TRAINER.format("gradient_checkpointing=True"),
        "fit": _TRAINER.format(_ACCUMULATE),
    },
    "lightning": {
        "autocast": 'With Lightning, pass `precision="bf16-mixed"` or `"16-mixed"` to the Trainer.',
        "optimizer": "With Lightning, do that in `configure_optimizers`.",
        "fit": "With Lightning, pass `accumulate_grad_batches` to the Trainer.",
    },
    "accelerate": {
        "compile": 'With accelerate, pass `dynamo_backend="inductor"` to the Accelerator.',
        "autocast": 'With accelerate, pass `mixed_precision="bf16"` or `"fp16"` to the Accelerator.',
        "batch upload": "With accelerate, pass `dataloader_config=DataLoaderConfiguration(non_blocking=True)`.",
        "fit": "With accelerate, pass `gradient_accumulation_steps` to the Accelerator.",
    },
}
# By the library that the line is in, and then by pattern.
_LINE_SETTINGS = {
    "transformers": {
        "by hand": 'In transformers, load the model with `attn_implementation="sdpa"`.',
        "vocabulary": "In transformers, call `model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64)`.",
        "logits": "In transformers, pass the model `logits_to_keep`, which is 1 for the last position.",
        "checkpoint": "In transformers, call `model.gradient_checkpointing_enable()`.",
        "chunked loss": "In transformers, call the base model without `labels`, and give `lm_head` to the chunks.",
        "gelu": 'In transformers, set the config\'s `hidden_act` or `activation_function` to "gelu_pytorch_tanh".',
        "rms_norm": "In transformers, put an `nn.RMSNorm` with the same weight in place of each of these modules.",
    },
    "peft": {"upcast": "In peft, pass `autocast_adapter_dtype=False` to `get_peft_model`."},
    "timm": {
        "by hand": "In timm, call `timm.layers.set_fused_attn(True)` before the model is made.",
        "checkpoint": "In timm, call `model.set_grad_checkpointing()`.",
    },
}
_NEEDS_AN_EDIT = {"attention", "float32 attention", "upcast", "equivalent", "unused", "upload", "host read"}
_NEED_NO_EDIT = {"when compiled", "turned off", "scaler", "batch upload"}  # variants of those
_GENERATING = 'With `generate()`, pass `cache_implementation="static"`, which compiles and replays the decode step.'


def library_of(origin: Origin | None) -> str:
    """The installed package that a line is in, or "" for the user's own."""
    parts = PurePath(origin.file).parts if origin else ()
    inside = (name for folder, name in itertools.pairwise(parts) if folder in ("site-packages", "dist-packages"))
    return next(inside, "")


def users_own(origin: Origin | None) -> Origin | None:
    """The line itself or, for one in a library, the user's innermost call that leads there."""
    callers = (Origin.at(*place) for place in reversed(origin.callers)) if origin and library_of(origin) else ()
    return next((caller for caller in callers if caller.text() and not library_of(caller)), origin)


def with_setting(advice: Advice, usage: Usage) -> Advice:
    """Adds the setting that does it, or says that the line is a library's."""
    library, kind = library_of(advice.origin), advice.variant or advice.pattern
    if usage.is_generation and kind in ("compile", "launches"):
        sentence = _GENERATING if usage.library == "transformers" else ""
    else:
        sentence = _LOOP_SETTINGS.get(usage.library, {}).get(kind) or _LINE_SETTINGS.get(library, {}).get(kind, "")
    if (library, kind) == ("transformers", "host read") and advice.origin and "isnan" in advice.origin.text():
        sentence = _TRAINER.format("logging_nan_inf_filter=False")
    needs_edit = advice.pattern in _NEEDS_AN_EDIT and kind not in _NEED_NO_EDIT
    if not sentence and library not in ("", "torch") and needs_edit:
        sentence = f"The line is in {library}, and we know of no setting that reaches it. Override its function."
    return replace(advice, text=f"{advice.text} {sentence}".rstrip())
