"""Get a model's answers about one text, and pay for each of them once."""

from dataclasses import dataclass
from typing import Any

from fanout_core import Context, PauseTask, PermanentError, Provider

from . import llm
from .parts import split
from .prompt import request_for
from .refusals import Refused
from .results import Reading
from .settings import CACHE_SECONDS, Settings

# Characters. If a text this short does not fit, it is not the text that is too long.
SHORTEST_PART = 1000
# How often a text is halved because the answer ran on. Each try is paid for in full.
_MAX_OVERRUNS = 2
_HARMLESS_TEXT = "This page is empty."
# Tokens. OpenAI counts an answer's bound against the minute's tokens, so it starts at what an answer should need.
_ROOM, _ROOM_FOR_A_FIELD = 2048, 200
# The servers and models that have needed more, as those that reason do.
_wordy: set[tuple[str, str]] = set()


@dataclass
class Asker:
    """Asks for the fields in the task's params."""

    ctx: Context
    provider: Provider
    settings: Settings

    async def read(self, text: str, start: int = 0, overruns: int = 0) -> list[Reading]:
        """One reading of the text, or several if the server can only take it in smaller parts."""
        request = request_for(text, self.ctx.params, self.settings)

        async def ask() -> dict[str, Any]:
            try:
                return await self._call(request)
            except llm.TooLong as error:
                if len(text) > SHORTEST_PART and overruns + error.overran <= _MAX_OVERRUNS:
                    self.ctx.log(f"{error}; reading these {len(text):,} characters in smaller parts")
                    # Stored like an answer, so that no later run sends this request again.
                    return {"fits": error.fits, "overran": error.overran}
                if isinstance(error.__cause__, Refused):
                    await self._pause_unless_others_pass()
                raise PermanentError(f"{error}, for a text of {len(text):,} characters: {error.advice}") from None
            except Refused:
                await self._pause_unless_others_pass()
                raise

        # The step is what other tasks reuse, since its key is the same in whatever form a server takes the request.
        reply = await self.ctx.astep("ask", ask, key=[self.settings.llm_server, request], cache=CACHE_SECONDS)
        if "said" in reply:
            return [Reading(start, reply["said"], reply.get("doubt"))]
        most = len(text) * 2 // 3
        readings = []
        # One after the other, so that the first part that fails is the last that is paid for.
        for offset, part in split(text, min(most, max(reply["fits"] or most, SHORTEST_PART))):
            readings += await self.read(part, start + offset, overruns + reply["overran"])
        return readings

    async def _call(self, request: dict[str, Any]) -> dict[str, Any]:
        model, most = (self.settings.llm_server, self.settings.llm_model), self.settings.llm_max_output_tokens

        async def is_wordy() -> bool:
            return model in _wordy

        # A later run must send the same request, in whatever process, to get the answer that is stored for it.
        wordy = await self.ctx.astep("room", is_wordy, key=request)
        for room in [most] if wordy else [min(most, _ROOM + _ROOM_FOR_A_FIELD * len(self.ctx.params.fields)), most]:
            completion = await llm.complete(self.provider, request, self.settings, self.ctx.idempotency_key, room)
            if not completion.has_usage:
                self.ctx.spend(**self.settings.cost(completion.tokens_in, completion.tokens_out))
            if not completion.met_its_bound:
                break
            _wordy.add(model)
        return {"said": completion.said(self.ctx.params), "doubt": completion.doubt}

    async def _pause_unless_others_pass(self) -> None:
        """A 400 or a 403 may be about one document or about them all. The same request on a harmless text tells."""
        try:
            await self._call(request_for(_HARMLESS_TEXT, self.ctx.params, self.settings))
        except (Refused, llm.TooLong) as error:
            if isinstance(error, Refused) or error.__cause__:
                raise PauseTask(f"{error}, whatever the document: {error.advice}, then resume the task") from None
        except (llm.MalformedAnswer, PermanentError):
            pass  # The request was accepted.
