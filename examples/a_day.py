"""A day with an LLM batch. Set OPENAI_API_KEY, and run `python a_day.py FOLDER` on a folder of .txt files."""

import sys
from pathlib import Path

from openai import OpenAI

from fanout_core import Fanout, Item

app, client, MODEL = Fanout(), OpenAI(max_retries=0), "gpt-6-luna"
app.limit("llm", rate="5000/minute", pause_on=(401,))


@app.job("papers")
def papers(item, ctx):
    def ask():
        with ctx.limit("llm"):
            reply = client.chat.completions.create(model=MODEL, messages=messages)
        # Put today's prices for a million tokens here.
        ctx.spend(usd=(reply.usage.prompt_tokens * 0.15 + reply.usage.completion_tokens * 0.60) / 1e6)
        return reply.choices[0].message.content

    messages = [{"role": "system", "content": ctx.params["prompt"]}, {"role": "user", "content": item.data}]
    return ctx.step("ask", ask, key=[MODEL, messages], cache=30 * 86400)


documents = [Item(path.name, path.read_text()) for path in sorted(Path(sys.argv[1]).glob("*.txt"))]
task = papers.run(documents[:-20], params={"prompt": "Give the sample size."}, sample=20)  # Try 20.
print(f"All would cost ${task.status().projected['usd']:.2f}")
task.resume(budget={"usd": 50})
task.run()
task = task.rerun({"prompt": "Give the sample size, in digits."}, sample=None).run()  # Change the prompt.
task.add(documents)  # Only the last 20 are new.
task.redo([document.key for document in documents[:3]], refresh=["ask"])
for record in task.run().items():
    print(record.key, record.result or record.error)
