"""Times forward and backward of transformers' Qwen3 MoE block, for main.rs.

Prints the median step in milliseconds, and the peak resident MB that the block added.
"""

import statistics
import sys
import time
from pathlib import Path

import torch
from transformers.models.qwen3_moe.configuration_qwen3_moe import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock


def peak_megabytes() -> float:
    """NaN where the system does not tell."""
    status = Path("/proc/self/status")
    if not status.exists():
        return float("nan")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024e-6


def main() -> None:
    implementation, device = sys.argv[1], sys.argv[2].replace("metal", "mps")
    experts, top_k, hidden, width, tokens, steps, threads = map(int, sys.argv[3:])
    torch.set_num_threads(threads)
    config = Qwen3MoeConfig(
        num_experts=experts,
        num_experts_per_tok=top_k,
        hidden_size=hidden,
        moe_intermediate_size=width,
        norm_topk_prob=True,
    )
    config._experts_implementation = implementation
    before = peak_megabytes()
    with torch.device(device):
        block = Qwen3MoeSparseMoeBlock(config)
        xs = torch.randn(1, tokens, hidden, requires_grad=True)
        seed = torch.randn(1, tokens, hidden)
    for parameter in block.parameters():
        torch.nn.init.uniform_(parameter, -0.035, 0.035)

    times = []
    for _ in range(steps + 1):
        start = time.perf_counter()
        (block(xs) * seed).sum().backward()
        block.zero_grad()
        xs.grad = None
        if device != "cpu":
            torch.accelerator.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    print(statistics.median(times[1:]), peak_megabytes() - before)


if __name__ == "__main__":
    main()
