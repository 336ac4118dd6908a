"""Answers a question with SmolLM2-135M-Instruct, whose NumPy code is in llama.py.

The model, 270 MB, is downloaded from huggingface.co on the first run.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

import blas
import llama
from tokenizers import Tokenizer

SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def prompt(question: str) -> str:
    turns = "".join(
        f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in (("system", SYSTEM), ("user", question))
    )
    return f"{turns}<|im_start|>assistant\n"


def tokenizer_of(model: str) -> Tokenizer:
    return Tokenizer.from_file(llama.file_of(model, "tokenizer.json")).compile()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--weights", "--gguf", default="int8", help="int8, int4, float32, or a GGUF file of the model")
    parser.add_argument("--cache", choices=("int8", "float16"), default="int8", help="the storage of keys and values")
    parser.add_argument("--model", default=llama.MODEL, help="a name on huggingface.co, or a folder")
    parser.add_argument("--tokens", type=int, default=256, help="the longest answer")
    args = parser.parse_args()
    if args.model.lower().endswith(".gguf"):
        args.model, args.weights = llama.MODEL, args.model
    if args.weights not in llama.SCHEMES and not Path(args.weights).is_file():
        parser.error(f"--weights must be {', '.join(llama.SCHEMES)} or a GGUF file; there is no file {args.weights!r}")
    if args.tokens < 1:
        parser.error("--tokens must be 1 or more")
    try:
        tokenizer = tokenizer_of(args.model)
        tokens = list(tokenizer.encode(prompt(args.question)).ids)
        model = llama.load(args.model, args.weights, len(tokens) + args.tokens, args.cache)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load the model: {error}")
    if len(tokens) + args.tokens > (most := model.config["max_position_embeddings"]):
        sys.exit(
            f"The question has {len(tokens):,} tokens; with --tokens {args.tokens} that passes the model's {most:,}."
        )

    sys.stdout.reconfigure(errors="replace")
    answer, shown, times = [], 0, [time.perf_counter()]
    for token in model.generate(tokens, args.tokens):
        times.append(time.perf_counter())
        answer.append(token)
        text = tokenizer.decode(answer).rstrip("\ufffd")  # a character may take several tokens
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print()
    if len(times) > 3:  # the second token's time is that of compiling for one token
        rate = (len(times) - 3) / (times[-1] - times[2])
        where = f"; float32 is {blas.description()}" if args.weights == "float32" else ""
        print(
            f"[first token after {times[1] - times[0]:.1f} s, then {rate:.0f} tokens a second{where}]", file=sys.stderr
        )


if __name__ == "__main__":
    main()
