#!/usr/bin/env python3
"""Tokenises a UTF-8 text file for amaxis-finetune, with a model's own tokenizer."""

import argparse
import sys
from pathlib import Path

import numpy
from safetensors import SafetensorError
from safetensors.numpy import save_file
from transformers import AutoTokenizer


def make_tokens(model: Path, text_file: Path, output: Path) -> int:
    """Writes the ids as the I32 tensor `tokens` of a safetensors file, and returns how many."""
    if not model.is_dir():
        raise ValueError(f"{model} is not a folder")
    inputs = [text_file, *model.glob("model*.safetensors"), *model.glob("*.json")]
    if output.exists() and any(output.samefile(path) for path in inputs):
        raise ValueError(f"{output} is also an input")
    text = text_file.read_text(encoding="utf-8-sig")

    tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if not ids:
        raise ValueError(f"the tokenizer of {model} finds no token in {text_file}")
    save_file({"tokens": numpy.array(ids, dtype=numpy.int32)}, output)
    return len(ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a checkpoint folder with its tokenizer")
    parser.add_argument("text", type=Path, help="the text file")
    parser.add_argument("output", type=Path, help="the token file to write")
    arguments = parser.parse_args()
    try:
        count = make_tokens(arguments.model, arguments.text, arguments.output)
    except UnicodeDecodeError as error:
        sys.exit(f"make_tokens.py: error: {arguments.text} is not UTF-8: {error}")
    except (OSError, SafetensorError, ValueError) as error:
        sys.exit(f"make_tokens.py: error: {error}")
    print(f"wrote {count} tokens to {arguments.output}")


if __name__ == "__main__":
    main()
