"""transformers with PEFT, on the adapter and the batch that versus_peft.rs saved in FOLDER.

Usage: peft_peer.py MODEL FOLDER check, or peft_peer.py MODEL FOLDER time DTYPE STEPS.
"""

import resource
import sys
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file

# Of the logits and of all gradients together. Rounding may change the experts of a few tokens.
BOUND = 1e-6


def load(path: str, folder: Path, dtype: torch.dtype) -> Any:
    base = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
    return peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True)


def forward(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and the last logits."""
    logits = model(ids[:, :-1], use_cache=False).logits.float()
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    return loss, logits[:, -1:].detach().clone()


def nmse(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> float:
    error = sum(float((ours - theirs).square().sum()) for ours, theirs in pairs)
    return error / sum(float(theirs.square().sum()) for _, theirs in pairs)


def check(model: Any, folder: Path, ours: dict[str, torch.Tensor]) -> None:
    loss, logits = forward(model, ours["ids"].long())
    loss.backward()
    theirs = {
        name.replace(".default", ""): weight.grad
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
    gradients = load_file(folder / "gradients" / "adapter_model.safetensors")
    if theirs.keys() != gradients.keys():
        sys.exit(f"the adapters differ in {sorted(theirs.keys() ^ gradients.keys())}")
    errors = {
        "logits": nmse([(ours["logits"], logits)]),
        "loss": nmse([(ours["loss"], loss.detach())]),
        "gradients": nmse([(gradients[name], theirs[name]) for name in theirs]),
    }
    summary = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    if not all(error <= BOUND for error in errors.values()):
        sys.exit(f"NMSE above {BOUND}: {summary}")
    print(f"NMSE against PEFT {peft.__version__} in F32: {summary}")


def time_steps(model: Any, ids: torch.Tensor, steps: int) -> None:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=2e-4, weight_decay=0, fused=True)
    times = []
    for _ in range(steps + 1):
        start = time.perf_counter()
        forward(model, ids)[0].backward()
        optimiser.step()
        optimiser.zero_grad()
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(sum(times[1:]) / steps, peak)


def main() -> None:
    path, folder = sys.argv[1], Path(sys.argv[2])
    ours = load_file(folder / "results.safetensors")
    if sys.argv[3] == "check":
        check(load(path, folder, torch.float32), folder, ours)
    else:
        model = load(path, folder, getattr(torch, sys.argv[4]))
        time_steps(model, ours["ids"].long(), int(sys.argv[5]))


if __name__ == "__main__":
    main()
