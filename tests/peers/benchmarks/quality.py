"""Compares the command's GGUF files with llama-quantize's, by KL divergence. See docs/reference/benchmarks.md.

kernlet and llama.cpp's programs must be on the PATH. What the folder already holds is not made again.
"""

import argparse
import re
import subprocess
from pathlib import Path

CONTEXT = ("-c", 512, "-b", 512)
CHUNKS = 40
METHODS = ("imatrix", "calibration", "size")


def run(*arguments):
    return subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=True).stdout


def made(path, *arguments):
    """`...` among the arguments stands for the output."""
    if not path.exists():
        partial = path.with_stem("partial")
        run(*(partial if each is ... else each for each in arguments))
        partial.rename(path)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "calibration", "test", "folder"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--mixes", nargs="+", default=("Q4_K_M", "IQ4_XS", "Q3_K_M"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    given = parser.parse_args()
    model, folder = given.model, given.folder
    folder.mkdir(exist_ok=True)
    reading = ("-m", model, *CONTEXT, "-f")
    importance = made(folder / "importance.gguf", "llama-imatrix", *reading, given.calibration, "--no-ppl", "-o", ...)
    saving = ("--chunks", CHUNKS, "--kl-divergence-base", ...)
    logits = made(folder / "logits.bin", "llama-perplexity", *reading, given.test, *saving)

    def show(path):
        said = run("llama-perplexity", "-m", path, *CONTEXT, "--kl-divergence", "--kl-divergence-base", logits)
        print(path.stem, path.stat().st_size, re.search(r"Mean +KLD: +([\d.]+)", said)[1], flush=True)

    for mix in given.mixes:
        show(theirs := made(folder / f"{mix}.gguf", "llama-quantize", "--imatrix", importance, model, ..., mix))
        options = {
            "imatrix": ("--format", mix, "--imatrix", importance),
            "calibration": ("--format", mix, "--calibration", given.calibration),
            "size": ("--size", theirs.stat().st_size, "--imatrix", importance),
        }
        for method in given.methods:
            show(made(folder / f"{mix}-{method}.gguf", "kernlet", "quantize", model, ..., *options[method]))


if __name__ == "__main__":
    main()
