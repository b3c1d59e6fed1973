"""The shapes on which FlyDSL (ROCm) checked and timed its vectorized softmax."""

import torch

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "f64": torch.float64}

Shape = tuple[int, int, str]
"""Rows, columns and dtype."""

FLYDSL_CASES: tuple[Shape, ...] = (
    (256, 1024, "f32"),
    (256, 2048, "f32"),
    (256, 2048, "f16"),
    (4096, 2048, "bf16"),
    (64, 4096, "bf16"),
    (128, 2000, "bf16"),
    (8192, 8192, "bf16"),
)
FLYDSL_TIMED: tuple[Shape, ...] = (
    (8192, 8192, "bf16"),
    (16384, 8192, "bf16"),
    (4096, 16384, "bf16"),
    (8192, 8192, "f32"),
)
VOCABULARIES = (50257, 128256, 151936)
"""The row widths of GPT-2's, Llama 3's and Qwen's logits."""
