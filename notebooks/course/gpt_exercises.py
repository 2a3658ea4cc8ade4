"""The checks of the exercises on a GPT's memory and on its trace."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

import explorer
from course import recorded_gpt
from course.exercises import Hint, _exercise, _number

Loss = Callable[[nn.Linear, Tensor, Tensor], Tensor]
ROWS, WIDTH, CLASSES = 12288, 768, 50304
LOGITS_BYTES = 2 * ROWS * CLASSES
PEAK_ALLOWED = 2e9
MOST_CHUNKS = 128
BANDWIDTH = 3.35e12  # an H100's, by its data sheet


@_exercise
def small_loss(fn: Loss, original: Loss) -> str:
    if not callable(fn):
        raise Hint(f"The answer is a function, not {type(fn).__name__}.")
    for rows in ROWS, 5003, 13:  # the last two are prime, so their chunks are unequal
        _same_loss(fn, original, rows)
    (_, before), (kept, peak) = _memory(original), _memory(fn)
    if peak < PEAK_ALLOWED:
        return f"It has the same value and gradients. Its predicted peak is {_gb(peak)}, down from {_gb(before)}."
    if kept >= 2 * LOGITS_BYTES:
        cause = f"Forward keeps {_gb(kept)} for backward, in chunks or not. Which of the three trades keeps less?"
    elif kept >= LOGITS_BYTES:
        cause = f"Forward still keeps {_gb(kept)}, which is all the logits. Call `head` inside the checkpoint too."
    elif peak > 0.9 * before:
        cause = "Forward keeps little, but backward makes all the logits again at once. Give it some rows at a time."
    else:
        cause = "That is the right way, but one chunk's logits are still too large. Use more chunks."
    raise Hint(f"The numbers are right, but the predicted peak is {_gb(peak)}. {cause}")


@_exercise
def share_of_bandwidth(answer: float) -> str:
    [kernel, *_] = recorded_gpt.launches(recorded_gpt.EAGER_TRACE, "aten::_log_softmax")
    moved = 2 * math.prod(kernel.shapes[0]) * torch.bfloat16.itemsize
    rate = moved / kernel.seconds
    percent = 100 * rate / BANDWIDTH
    if math.isclose(_number(answer), percent, abs_tol=1):
        return (
            f"It moves {_gb(moved)} at {rate / 1e12:.2f} TB/s, which is {percent:.0f}%. That is a lower bound: "
            "a trace does not show whether a kernel reads its input more than once."
        )
    slips = (
        (percent / 2, "That is half of it. The trace lists an aten op's inputs only, and a bfloat16 is 2 bytes."),
        (percent / 4, "That counts elements, and only those that are read. Count bytes, and the write too."),
        (percent * 2, "No kernel passes 100%. A bfloat16 is 2 bytes, and there is one read and one write."),
        (percent / 100, "That is the fraction. Give it in percent."),
        (1e4 / percent, "That is upside down. Divide the kernel's bytes per second by the card's."),
        (100 - percent, "That is the share that it leaves unused."),
        *((rate / unit, "That is its speed. What percentage of the card's is it?") for unit in (1, 1e9, 1e12)),
    )
    for value, hint in slips:
        if math.isclose(answer, value, rel_tol=0.025):
            raise Hint(hint)
    if not 1 <= answer <= 100:
        raise Hint("The answer is between 1 and 100. Check the units: a µs is 1e-6 s, and a TB is 1e12 bytes.")
    raise Hint(
        f"Too {'high' if answer > percent else 'low'}. Take the forward kernel's row. "
        "Divide the bytes that it reads and writes by its time, and that by the card's bytes per second."
    )


def _same_loss(fn: Loss, original: Loss, rows: int) -> None:
    (loss, *gradients), (expected, *wanted) = (_loss_and_gradients(each, rows) for each in (fn, original))
    if not torch.allclose(loss, expected, rtol=1e-4):
        raise Hint(
            f"For {rows:,} rows your loss is {loss:.6g}, and should be {expected:.6g}. "
            + _cause_of_wrong_loss(float(loss / expected), rows)
        )
    for name, found, true in zip(("hidden", "head.weight"), gradients, wanted, strict=True):
        if found is None:
            raise Hint(f"The loss is right, but no gradient reaches `{name}`. Do not detach it.")
        if not (found - true).norm() <= 1e-4 * true.norm():
            raise Hint(
                f"The loss is right, but the gradient of `{name}` is not. A checkpoint calls your function again in "
                "backward, when a loop's variables have their last values. Pass each chunk's targets as an argument."
            )


def _cause_of_wrong_loss(ratio: float, rows: int) -> str:
    if rows != ROWS:
        return (
            f"It is right for {ROWS:,}, but other sizes leave a shorter last chunk. "
            'Add up every row\'s loss, with reduction="sum", and divide by len(targets).'
        )
    if math.isclose(ratio, rows, rel_tol=1e-3):
        return "That is the sum over the rows, and the loss is their mean."
    if ratio > 1.5 or ratio < 1 / 1.5:
        return 'Add up every row\'s loss, with reduction="sum" in each chunk, and divide once, by the number of rows.'
    return "Does every row count once, and meet its own target?"


def _loss_and_gradients(fn: Loss, rows: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """For a small head, on the CPU. The inputs are the same on every try."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        head, targets = nn.Linear(8, 11, bias=False), torch.randint(11, (rows,))
        # Later rows have larger losses, so that weighing the chunks wrongly shows.
        hidden = (torch.randn(rows, 8) * torch.linspace(1, 4, rows)[:, None]).requires_grad_()
    calls = []

    def count_call(*_: object) -> None:
        calls.append(None)
        if len(calls) > MOST_CHUNKS:
            raise Hint(f"That is more than {MOST_CHUNKS} chunks. Each one reads all of the head's weights: use fewer.")

    try:
        with head.register_forward_pre_hook(count_call):
            loss = fn(head, hidden, targets)
        if not isinstance(loss, Tensor):
            raise Hint(f"Your function returns {type(loss).__name__}, and should return a tensor.")
        if loss.numel() != 1:
            raise Hint(f"Your function returns a tensor of shape {list(loss.shape)}, and a loss is one number.")
        if not loss.requires_grad:
            raise Hint("Your loss has no gradient, so nothing could be trained on it.")
        loss.backward()
    except (NotImplementedError, Hint):
        raise
    except Exception as error:
        raise Hint(f"For {rows:,} rows and a head of 8 × 11, your function raised {_described(error)}") from None
    return loss.detach().float().reshape(()), hidden.grad, head.weight.grad


def _memory(fn: Loss) -> tuple[int, int]:
    """The bytes that forward keeps and the peak, in a dry run at the GPT's size."""
    with explorer.dry_run("H100"):
        with torch.device("cuda"):
            head, targets = nn.Linear(WIDTH, CLASSES, bias=False), torch.randint(CLASSES, (ROWS,))
            hidden = torch.randn(ROWS, WIDTH, requires_grad=True)
        before = torch.cuda.memory_allocated()
        try:
            with torch.autocast("cuda", torch.bfloat16):
                loss = fn(head, hidden, targets)
            kept = torch.cuda.memory_allocated() - before
            loss.backward()
        except Exception as error:
            raise Hint(f"It is right on the CPU, but on the card your function raised {_described(error)}") from None
        return kept, torch.cuda.max_memory_allocated()


def _described(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _gb(nbytes: float) -> str:
    return f"{nbytes / 1e9:.2f} GB"
