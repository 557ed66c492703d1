"""Times a constraint's masks at a vocabulary of 248,320 tokens.

Usage: masks.py REDRAFT SMOLLM2_FOLDER QWEN_TOKENIZER.json NEW_FOLDER

It first writes SmolLM2 into NEW_FOLDER, with its vocabulary filled up from Qwen's, and then with pairs of Qwen's
tokens. The new tokens have no embedding, so the model writes as before while every mask has them all to sort.
"""

import itertools
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

VOCABULARY = 248_320
EMBEDDING = "model.embed_tokens.weight"
TEXT = {"type": "string"}
PERSON = {"name": TEXT, "age": {"type": "integer"}, "biography": TEXT, "hobbies": {"type": "array", "items": TEXT}}
SCHEMA = {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False}
CONSTRAINTS = {
    "none": [],
    "schema": ["--json-schema", json.dumps({"type": "array", "items": SCHEMA, "minItems": 9})],
    "any JSON": ["--json-schema", json.dumps({"type": "array", "minItems": 99})],
    "regex": ["--regex", r"([A-Z][a-z]+ [A-Z][a-z]+, [0-9]{2}: [a-z ]+\n){99}"],
    "words": ["--regex", "([a-zA-Z ,.]{1,30} ?){1,200}"],
    "Unicode": ["--regex", r"(\w{1,20}[ ,.]{0,2}){1,200}"],
}


def grow(source: Path, donor: Path, folder: Path) -> None:
    shutil.copytree(source, folder)
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    tokens, rng = list(json.loads(donor.read_text())["model"]["vocab"]), random.Random(1)
    pairs = ("".join(rng.choices(tokens[:10_000], k=2)) for _ in itertools.count())
    for token in itertools.takewhile(lambda _: len(vocab) < VOCABULARY, itertools.chain(tokens, pairs)):
        vocab.setdefault(token, len(vocab))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": VOCABULARY}))

    file = (source / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(file[:8], "little")
    header, data = json.loads(file[8:start]), bytearray()
    header.pop("__metadata__", None)
    for name, tensor in header.items():
        values = file[start + tensor["data_offsets"][0] : start + tensor["data_offsets"][1]]
        if name == EMBEDDING:
            values = values.ljust(len(values) // tensor["shape"][0] * VOCABULARY, b"\0")
            tensor["shape"][0] = VOCABULARY
        tensor["data_offsets"] = [len(data), len(data) + len(values)]
        data += values
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)


def main() -> None:
    redraft, (source, donor, folder) = sys.argv[1], map(Path, sys.argv[2:])
    if not folder.exists():
        grow(source, donor, folder)
    print("constraint   step ms   of which masks on the host")
    for name, options in CONSTRAINTS.items():
        command = [redraft, "generate", "-m", str(folder), "--json", "--draft", "0", "-n", "200", "--ignore-eos"]
        prompt = "Describe nine people: name, age, biography and hobbies."
        reply = json.loads(subprocess.run([*command, *options, prompt], capture_output=True, check=True).stdout)
        step, mask = (reply[key] / len(reply["rounds"]) for key in ("decode_ms", "mask_ms"))
        print(f"{name:10} {step:9.2f}   {mask:.3f} ms, {100 * mask / step:.1f}%", flush=True)


if __name__ == "__main__":
    main()
