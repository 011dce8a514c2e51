"""What a task gave."""

import csv
import io
import json

from fanout_core.files import stream_results


def results(task):
    return [item.result for item in task.items()]


def exported(task, format):
    """The rows of its export as "csv" or "jsonl"."""
    text = b"".join(stream_results(task.items, format)).decode("utf-8-sig")
    return list(csv.DictReader(io.StringIO(text)) if format == "csv" else map(json.loads, text.splitlines()))
