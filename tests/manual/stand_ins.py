"""What the samples use without defining it. `ask` is the one that docs/README.md describes."""

import re
from types import SimpleNamespace

FILES = {
    "papers/a.txt": "one two",
    "papers/b.txt": "three",
    "papers/empty.txt": "",
    "papers.csv": "doi,abstract\n10.1/a,one two\n10.1/b,three\n",
}
TABLES = "CREATE TABLE report (task_id text); CREATE TABLE summary (task_id text, key text, state text, text text)"

# For a job that its page declares and never runs.
ITEM, PARAMS = "one two", {"prompt": "How long is it?", "day": "2026-07-01"}
FILE_ITEM = {"path": "papers/a.txt"}

documents = [f"paper {number}" for number in range(100)]
provider = SimpleNamespace(upload=str, is_ready=bool, download=str)
model = SimpleNamespace(encode=lambda texts: [[len(text)] for text in texts])
split = str.split
build_report = "the report of {} for {}".format
list_customers = ["acme"].copy


def ask(prompt, text):
    if prompt.startswith("How many patients"):
        return SimpleNamespace(text=re.findall(r"\d+", text)[-1 if "took part" in prompt else 0], tokens=10, price=0.01)
    return SimpleNamespace(text=f"{len(str(text).split())} words", tokens=10, price=0.01)


async def ask_async(prompt, text):
    return ask(prompt, text)
