"""`python peers.py TOOL FOLDER` prints, as JSON, the seconds that a tool takes over the files and each one's text."""

import json
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any


def pdfplumber_text(path: Path) -> str:
    import pdfplumber

    with pdfplumber.open(path) as pdf:
        return "\n".join(page.extract_text() for page in pdf.pages)


@cache
def _engine() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from rapidocr import RapidOCR

    return RapidOCR(params={"Global.log_level": "critical", "EngineConfig.onnxruntime.intra_op_num_threads": 1})


def rapidocr_text(path: Path) -> str:
    return "\n".join(_engine()(path).txts or ())


if __name__ == "__main__":
    paths, began = sorted(Path(sys.argv[2]).iterdir()), time.perf_counter()
    with ProcessPoolExecutor(2) as pool:
        texts = list(pool.map({"pdfplumber": pdfplumber_text, "RapidOCR": rapidocr_text}[sys.argv[1]], paths))
    print(json.dumps([time.perf_counter() - began, {path.name: text for path, text in zip(paths, texts, strict=True)}]))
