"""A real decoder against transformers' greedy text, and its GGUF files against llama.cpp.

    python -m benchmarks.decoders CHECKPOINT LLAMA_PERPLEXITY FILE.gguf...

It fails if a text differs, or if a perplexity differs by more than 1%.
"""

import argparse
import math
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import NamedTemporaryFile
from typing import Any

import primserve
from benchmarks.report import header, row

TOLERANCE = 0.01

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Écris une phrase sur la mer, puis traduis-la en anglais.",
    f"Summarise this:\n\n{topics['assert']}",
]
_ANSWER_TOKENS = 100

# llama.cpp cuts a text into windows of this many tokens, and scores the second half of each.
_WINDOW, _WINDOWS = 512, 8
# Python's own manual, which every installation has.
_TEXT = topics["types"][:24_000].strip()


def greedy_texts_agree(folder: Path) -> bool:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    oracle: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model, equal, tokens = primserve.load(folder), 0, 0
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        prompt: Any = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        expected = oracle.generate(**prompt, max_new_tokens=_ANSWER_TOKENS, do_sample=False)
        found: Any = model.generate(messages, max_tokens=_ANSWER_TOKENS, temperature=0)
        equal += found.prompt_tokens + found.tokens == expected[0].tolist()
        tokens += len(found.tokens)
    print(f"{equal} of {len(QUESTIONS)} greedy answers, of {tokens} tokens, are transformers'.\n")
    return equal == len(QUESTIONS)


def our_perplexity(file: Path) -> float:
    model = primserve.load(file)
    vocabulary = model.prompter.vocabulary
    ids, bos = (vocabulary.encode_raw(each, "the text") for each in (_TEXT, ""))
    logprobs = []
    for start in range(0, _WINDOW * _WINDOWS, _WINDOW):
        window = bos + ids[start + len(bos) : start + _WINDOW]
        scored: Any = model.generate(window, max_tokens=0, logprobs=0, scores_prompt=True)
        logprobs += [each.logprob for each in scored.prompt_logprobs[_WINDOW // 2 :]]
    return math.exp(-math.fsum(logprobs) / len(logprobs))


def peer_perplexity(program: Path, file: Path) -> float:
    with NamedTemporaryFile("w", encoding="utf-8") as text:
        text.write(_TEXT)
        text.flush()
        options = ["-f", text.name, "-c", str(_WINDOW), "--chunks", str(_WINDOWS), "--no-escape"]
        done = subprocess.run([program, "-m", file, *options], capture_output=True, check=True)
    (found,) = re.findall(rb"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)
    return float(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, count in (("checkpoint", None), ("llama_perplexity", None), ("files", "*")):
        parser.add_argument(name, type=Path, nargs=count)
    given = parser.parse_args()
    passed = greedy_texts_agree(given.checkpoint)
    print(header("File", "primserve", "llama.cpp", "Difference"))
    for file in given.files:
        ours, theirs = our_perplexity(file), peer_perplexity(given.llama_perplexity, file)
        print(row(file.stem, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.2%}"))
        passed &= abs(ours / theirs - 1) <= TOLERANCE
    sys.exit(not passed)


if __name__ == "__main__":
    main()
