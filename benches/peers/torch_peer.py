#!/usr/bin/env python3
"""Times PyTorch's CPU softmax, with the input and output of ggml_peer.cpp."""

import functools
import sys
import time

import torch

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
MOST_CALLS = 5000


@functools.lru_cache(maxsize=1)
def logits(dtype: str, outer: int, length: int, inner: int) -> torch.Tensor:
    # PyTorch has a faster kernel for the last dimension.
    shape = (outer, length) if inner == 1 else (outer, length, inner)
    return (3 * torch.randn(shape)).to(DTYPES[dtype])


def softmax(seconds: float, xs: torch.Tensor) -> list[float]:
    times: list[float] = []
    spent = 0.0
    while spent < seconds and len(times) < MOST_CALLS:
        start = time.perf_counter()
        torch.softmax(xs, 1)
        times.append(time.perf_counter() - start)
        spent += times[-1]
    return times


def main() -> None:
    for line in sys.stdin:
        seconds, op, *words = line.split()
        times = []
        if op == "softmax":
            outer, length, inner, threads = map(int, words[1:])
            torch.set_num_threads(threads)
            times = softmax(float(seconds), logits(words[0], outer, length, inner))
        print(*(f"{1e6 * call:.2f}" for call in times), flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
