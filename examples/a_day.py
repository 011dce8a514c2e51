"""A day with an LLM batch. Set OPENAI_API_KEY, and run `python a_day.py FOLDER` on a folder of .txt files."""

import sys
from pathlib import Path

from openai import OpenAI

from fanout_core import Fanout, Item

app = Fanout()
client = OpenAI(http_client=app.provider("llm", rate="5000/minute", cache=30 * 86400).client())


@app.job("papers")
def papers(item, ctx):
    messages = [{"role": "system", "content": ctx.params["prompt"]}, {"role": "user", "content": item.data}]
    return client.chat.completions.create(model="gpt-6-luna", messages=messages).choices[0].message.content


documents = [Item(path.name, path.read_text()) for path in sorted(Path(sys.argv[1]).glob("*.txt"))]
task = papers.run(documents[:-20], params={"prompt": "Give the sample size."}, sample=20)  # Try 20.
print(f"All would cost ${task.status().projected['usd']:.2f}")
task.resume(budget={"usd": 50})
task.run()
task = task.rerun({"prompt": "Give the sample size, in digits."}, sample=None).run()  # Change the prompt.
task.add(documents)  # Only the last 20 are new.
task.redo([document.key for document in documents[:3]], refresh=["llm"])
for record in task.run().items():
    print(record.key, record.result or record.error)
