"""Lists the MoE models of transformers and llama.cpp that the table of families lacks.

    python scripts/missing_families.py [LLAMA_CPP_SOURCE]

It reads the installed transformers' source, and the table in docs/families.md, which a test holds
to the code.
"""

import argparse
import importlib
import importlib.util
import re
import sys
from pathlib import Path

MANUAL = Path(__file__).parents[1] / "docs/families.md"
MOE_CLASS = re.compile(
    r"^class \w*(Experts|MoE|MOE|Moe(Block|MLP|Layer)|SparseMoe|SparseMLP)\w*\(nn\.Module",
    re.MULTILINE,
)


def listed(column: int) -> set[str]:
    table = MANUAL.read_text().split("| `model_type` |")[1].split("\n\n")[0]
    cells = [row.split("|")[column + 1] for row in table.splitlines()[2:]]
    return set(re.findall(r"`([^`]+)`", " ".join(cells)))


def transformers_modules() -> dict[str, set[str]]:
    """Each module that has a MoE block, with the model types of its configs."""
    spec = importlib.util.find_spec("transformers")
    if spec is None or spec.origin is None:
        sys.exit("transformers is not installed")
    modules = {}
    for path in Path(spec.origin).parent.glob("models/*/modeling_*.py"):
        if MOE_CLASS.search(path.read_text()):
            configs = path.parent.glob("configuration_*.py")
            text = "".join(config.read_text() for config in configs)
            types = re.findall(r'^    model_type = "([^"]+)"', text, re.MULTILINE)
            modules[path.parent.name] = {name.removesuffix("_text") for name in types}
    return modules


def llama_cpp_architectures(source: Path) -> dict[str, set[str]]:
    """Each architecture that may have a stack of experts."""
    sys.path.insert(0, str(source / "gguf-py"))
    gguf = importlib.import_module("gguf")
    names = [
        gguf.MODEL_ARCH_NAMES[architecture]
        for architecture, tensors in gguf.MODEL_TENSORS.items()
        if gguf.MODEL_TENSOR.FFN_DOWN_EXP in tensors
    ]
    return {name: {name} for name in names}


def report(what: str, models: dict[str, set[str]], known: set[str]) -> None:
    missing = sorted(model for model, names in models.items() if not names & known)
    print(f"{len(models) - len(missing)} of {len(models)} {what} are listed. Missing:")
    print("".join(f"  {model}\n" for model in missing))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("llama_cpp", type=Path, nargs="?", help="llama.cpp's source")
    source = parser.parse_args().llama_cpp
    if source and not (source / "gguf-py").is_dir():
        parser.error(f"{source} has no folder gguf-py")
    report("MoE modules of transformers", transformers_modules(), listed(0))
    if source:
        report(
            "MoE architectures of llama.cpp", llama_cpp_architectures(source), listed(1)
        )


if __name__ == "__main__":
    main()
