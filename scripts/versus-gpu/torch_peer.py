"""Prints PyTorch's times for the work of main.rs, on cold caches, each result checked first."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch.nn.functional import silu

TOP_K = 8


class Timer:
    def __init__(self, device: str, rounds: int) -> None:
        self.device, self.rounds = device, rounds
        self.ballast = torch.zeros(256 << 20 if device == "cuda" else 1, device=device)

    def once(self, call: Callable[[], object]) -> float:
        self.ballast.add(1)
        if self.device != "cuda":
            began = time.perf_counter()
            call()
            return (time.perf_counter() - began) * 1e6
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    def report(
        self, work: str, call: Callable[[], object], amount: int, unit: str
    ) -> None:
        micros = statistics.median(self.once(call) for _ in range(self.rounds))
        print(
            f"{work:<34} {'PyTorch':<14} {micros:>10.1f} us {amount / micros / 1e6:>8.3f} {unit}"
        )


def check(what: str, got: torch.Tensor, expected: torch.Tensor, bound: float) -> None:
    error = float((got.double() - expected).square().sum() / expected.square().sum())
    if not error <= bound:
        raise SystemExit(f"{what} is wrong: NMSE {error:e}")


def softmax(
    timer: Timer, name: str, dtype: torch.dtype, length: int, size: int
) -> None:
    rows = max(size // dtype.itemsize // length, 1)
    xs = (3 * torch.randn(rows, length)).to(dtype)
    check("the softmax", xs.softmax(1)[-1], xs[-1].double().softmax(0), 2e-5)
    timer.report(
        f"softmax {name} {rows}x{length}", lambda: xs.softmax(1), 2 * xs.nbytes, "TB/s"
    )


def route(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    weights, ids = logits.softmax(1).topk(TOP_K)
    return weights / weights.sum(1, keepdim=True), ids


def router(timer: Timer, tokens: int, count: int) -> None:
    logits = 2 * torch.randn(tokens, count)
    check(
        "the router", route(logits)[0], logits.double().topk(TOP_K)[0].softmax(1), 1e-9
    )
    timer.report(
        f"router {tokens}x{count}", lambda: route(logits), logits.nbytes, "TB/s"
    )


def experts(timer: Timer, tokens: int, count: int, hidden: int, width: int) -> None:
    """Like candle, PyTorch gets the slots sorted by expert for free."""
    grouped_mm = torch.nn.functional.grouped_mm
    gate_up = (0.02 * torch.randn(count, 2 * width, hidden)).bfloat16()
    down = (0.02 * torch.randn(count, hidden, width)).bfloat16()
    xs = torch.randn(tokens, hidden).bfloat16()
    weights, ids = route(torch.randn(tokens, count))
    order = ids.flatten().argsort()
    sources, back, shares = (
        order // TOP_K,
        order.argsort(),
        weights.bfloat16().unsqueeze(1),
    )
    ends = ids.flatten().bincount(minlength=count).cumsum(0).int()

    def forward() -> torch.Tensor:
        gate, up = grouped_mm(xs[sources], gate_up.mT, offs=ends).chunk(2, 1)
        ys = grouped_mm(silu(gate) * up, down.mT, offs=ends)
        return (shares @ ys[back].view(tokens, TOP_K, hidden)).squeeze(1)

    gate, up = (gate_up[ids[-1]].double() @ xs[-1].double()).chunk(2, 1)
    slots = (down[ids[-1]].double() @ (silu(gate) * up).unsqueeze(2)).squeeze(2)
    check("the experts", forward()[-1], weights[-1].double() @ slots, 1e-3)
    operations = 6 * tokens * TOP_K * hidden * width
    timer.report(f"experts bf16 {tokens} tokens", forward, operations, "TFLOP/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--quick", action="store_true", help="tiny sizes, to check this script"
    )
    options = parser.parse_args()
    torch.set_default_device(options.device)
    timer = Timer(options.device, 1 if options.quick else 21)
    for name, dtype in [("f32", torch.float32), ("bf16", torch.bfloat16)]:
        for length in [128, 1024, 8192, 32_768, 131_072]:
            softmax(timer, name, dtype, length, 1 << 16 if options.quick else 256 << 20)
    router(timer, 4096, 128)
    for tokens in [1, 32] if options.quick else [1, 16, 32, 512, 4096]:
        experts(timer, tokens, *((16, 256, 256) if options.quick else (128, 2048, 768)))


if __name__ == "__main__":
    main()
