"""Jobs for the page's tests."""

import os
from pathlib import Path

from fanout_core import PermanentError
from tests.support.app import app, declare, follow_script


def chatty(item, ctx):
    """Logs the lines in `say`, fails with `broken` until the gate `mended` is open, and then follows the script."""
    script = item.data if isinstance(item.data, dict) else {}
    for line in script.get("say", []):
        ctx.log(line, echo=line)
    if script.get("broken") and not Path(os.environ["RUN_LOG"]).with_name("gate-mended").exists():
        raise PermanentError(script["broken"])
    return follow_script(item, ctx)


declare("chatty", "capped", chatty)
app.job("unlisted", queue="capped")(follow_script)
