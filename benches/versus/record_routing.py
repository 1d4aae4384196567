"""Writes granite_routing.bin: the experts that one layer of Granite picks for each token of a text.

A token is eight bytes, best expert first. The layer is the one of median skew. Needs `torch` and
`transformers`, and downloads the model.
"""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
HERE = Path(__file__).parent
TEXT = HERE.parent.parent / "tests/fixtures/generate/prose.txt"


def skew(ids: torch.Tensor, experts: int) -> float:
    """The standard deviation of the experts' token counts, over their mean."""
    counts = torch.bincount(ids.flatten(), minlength=experts).float()
    return float(counts.std() / counts.mean())


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text(), return_tensors="pt")
    experts, k = model.config.num_local_experts, model.config.num_experts_per_tok
    layers: list[torch.Tensor] = []

    def record(router: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        (weight,) = router.parameters()
        layers.append((inputs[0].flatten(0, -2) @ weight.T).topk(k).indices)

    for name, module in model.named_modules():
        if name.endswith(".router"):
            module.register_forward_pre_hook(record)
    with torch.no_grad():
        model.model(**tokens)
    ids = sorted(layers, key=lambda ids: skew(ids, experts))[len(layers) // 2]
    (HERE / "granite_routing.bin").write_bytes(ids.to(torch.uint8).numpy().tobytes())
    shares = torch.bincount(ids.flatten(), minlength=experts) / len(ids)
    print(
        f"{len(ids)} tokens; an expert gets from {shares.min():.1%} to {shares.max():.1%} of them"
    )


if __name__ == "__main__":
    main()
