"""Split long documents, embed their parts in batches, and gather one vector for each document.

pip install onnxruntime "tokenizers>=1" huggingface_hub numpy
fanout run documents --app embed_documents:app --param folder=FOLDER --out vectors.jsonl
"""

import os
from functools import cache
from pathlib import Path

import numpy

from fanout_core import Fanout, Item, PermanentError

MODEL = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256
PART_WORDS = 120

app = Fanout()
app.queue("model", concurrency=None, per_process=1)  # One call already uses every core.


@cache
def load_model():
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or it reports its use to its maker.
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Padding, Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.truncation, tokenizer.padding = Truncation(MOST_TOKENS), Padding()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Leave idle cores to other processes.
    return tokenizer.compile(), onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"), options)


def encode(texts):
    """A vector for each text: the mean of those of its tokens."""
    tokenizer, session = load_model()
    encoded = tokenizer.encode_batch(texts)
    ids, mask = numpy.array([each.ids for each in encoded]), numpy.array([each.attention_mask for each in encoded])
    tokens = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": numpy.zeros_like(ids)})[0]
    return (tokens * mask[..., None]).sum(axis=1) / mask.sum(axis=1, keepdims=True)


@app.job("embed", "model", batch=int(os.environ.get("EMBED_BATCH", 32)))
def embed(items, ctx):
    return encode([item.data for item in items])


def split(path):
    words = path.read_text(encoding="utf-8").split()
    if not words:
        raise PermanentError("the document is empty")
    for start in range(0, len(words), PART_WORDS):
        yield " ".join(words[start : start + PART_WORDS])


@app.job("documents", permanent=UnicodeDecodeError)
def documents(item, ctx):
    # The handler runs again once its parts are embedded. `split` is a generator, and only the first run reads it.
    parts = ctx.map("parts", embed, split(Path(item.data)))
    for part in parts.items("failed"):
        raise PermanentError(f"part {part.key} has no vector: {part.error}")
    if parts.status().cancelled:
        raise PermanentError("its parts were cancelled")
    vectors = [part.result for part in parts.items()]
    mean = numpy.mean(vectors, axis=0)
    return {"parts": len(vectors), "vector": mean / numpy.linalg.norm(mean)}


@documents.items
def files(params):
    return (Item(path.name, str(path.resolve())) for path in sorted(Path(params["folder"]).glob("*.txt")))
