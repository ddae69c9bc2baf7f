"""Web server workers that serve one copy of a language model, converted to bfloat16.

With plain `from_pretrained`, each worker would convert the weights and keep a copy of its own.
Here one worker converts them. The others get that copy, and so does a worker or a whole server
that is restarted.

pip install gunicorn transformers
gunicorn --workers 4 --timeout 300 --chdir examples serve_model:app
curl 'localhost:8000/?prompt=The+capital+of+France+is'

Add `&logits=1` for every token's score.
"""

import json
import os
from urllib.parse import parse_qs

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shmd

MODEL = "distilbert/distilgpt2"
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


def build() -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)


# One worker runs `build` and the others wait for it. If it dies, another takes over.
# The copy outlives the last worker by a minute, so that a restarted server finds it.
model = shmd.Client().load(f"/models/{MODEL}", build, device=DEVICE, keep=60)
tokenizer = AutoTokenizer.from_pretrained(MODEL)


def app(environ, start_response):
    query = parse_qs(environ["QUERY_STRING"])
    if "prompt" not in query:
        start_response("400 Bad Request", [("Content-Type", "text/plain")])
        return [b"Give a prompt, as in /?prompt=Hello\n"]
    tokens = tokenizer(query["prompt"][0], return_tensors="pt", truncation=True).to(DEVICE)
    with torch.inference_mode():
        logits = model(**tokens).logits[0, -1]
    reply = {
        "next": tokenizer.decode(logits.argmax()),
        "worker": os.getpid(),
        "private_bytes": shmd.private_bytes(model),
    }
    if "logits" in query:
        reply["logits"] = logits.tolist()
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps(reply).encode()]
