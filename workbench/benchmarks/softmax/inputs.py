"""The values that the softmax is timed on. Which of its two passes a row takes depends on them."""

from functools import cache

import torch

from workbench.studies.softmax_shapes import DTYPES

NORMAL, LOGITS, CAUSAL, WORST = "normal", "GPT-2's logits", "causal mask", "worst"
MODEL, VOCABULARY = "openai-community/gpt2", 50257
_PROMPT = (
    "The ferry left the harbour at six in the morning, with forty passengers and a load of "
    "timber. By noon the wind had turned, and the captain decided to wait behind the island. "
    '"We will lose three hours," she said, "but we will arrive with everything on board." '
    "Meanwhile, in the engine room, a mechanic was reading about matrices: the product of A and B "
    "has as many rows as A, and as many columns as B. He wrote 12 * 12 = 144 in the margin, "
    "closed the book, and went up to see whether there was any coffee left."
)


def values(data: str, rows: int, cols: int, dtype: str) -> torch.Tensor:
    if data == LOGITS:
        logits = _logits()
        return logits[torch.randperm(len(logits))[:rows]].to(DTYPES[dtype])
    x = torch.randn(rows, cols)
    if data == CAUSAL:  # One square of scores for each head.
        x.masked_fill_(torch.arange(cols) > torch.arange(rows)[:, None] % cols, -torch.inf)
    if data == WORST:  # Every other row is tried in vain, and the rest are tested in vain.
        x[::2, 1] = 100
    return x.to(DTYPES[dtype])


def without_logits() -> str | None:
    """Why there are none, or None once the model has been downloaded and run."""
    try:
        _logits()
    except ImportError:
        return "they need transformers; run: pip install transformers"
    except OSError as error:
        return f"{MODEL} is not in the cache, and the hub could not be reached ({error})"
    return None


@cache
def _logits() -> torch.Tensor:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(MODEL)(_PROMPT, return_tensors="pt")
    with torch.no_grad():
        logits: torch.Tensor = AutoModelForCausalLM.from_pretrained(MODEL)(**tokens).logits[0]
    return logits
