"""The bodies of a load's requests, which are joined from pieces that were serialised beforehand."""

import json
from collections.abc import Generator, Mapping
from typing import NamedTuple, TypeAlias

from optiserve.config.benchmark import BenchmarkRun
from optiserve.load.guidellm.workload.texts import Texts
from optiserve.records.errors import InputError
from optiserve.records.load import Target
from optiserve.records.traffic import Load, Session, Turn
from optiserve.traffic.laps import lap_tag

_Pieces: TypeAlias = list[bytes | memoryview]
_USER, _ASSISTANT = (b'{"role":"%s","content":"' % role for role in (b"user", b"assistant"))


class Route(NamedTuple):
    """How requests to one endpoint are written."""

    prompt_key: bytes
    length_key: bytes | None
    """The key of the reply's length, which is None where nothing is generated."""
    takes_messages: bool
    counts_tokens: bool
    """Whether a stream can say with each chunk how many tokens it has had."""


_ROUTES = {
    "/v1/completions": Route(b"prompt", b"max_tokens", False, True),
    "/v1/chat/completions": Route(b"messages", b"max_completion_tokens", True, True),
    "/v1/responses": Route(b"input", b"max_output_tokens", True, False),
    "/v1/embeddings": Route(b"input", None, False, False),
}


class Answer(NamedTuple):
    """What the next turn needs of a reply. The server may have given neither text nor ids."""

    prompt_tokens: int
    text: str
    token_ids: list[int]


class Bodies:
    """Made-up prompts are token ids, or words on a route that takes messages.

    `sessions` holds the load's sessions and then those of its warm-up.
    """

    def __init__(
        self, load: Load, run: BenchmarkRun, target: Target, words: Mapping[int, str]
    ) -> None:
        if run.request_format not in _ROUTES:
            raise InputError(
                f"The run {run.name!r} cannot send a workload to {run.request_format}.\n"
                f"Set its request_format to one of: {', '.join(_ROUTES)}."
            )
        self.route = route = _ROUTES[run.request_format]
        self.sessions = sessions = load.sessions + load.warmup
        self.template = (0, 0)
        """The tokens that the chat template adds to a first turn, and to each later one."""
        self._heads = {
            adapter: _head(adapter or target.model, route, run.temperature)
            for adapter in {None, *(each.adapter for each in sessions)}
        }
        written = [
            word.encode() if route.takes_messages else b",%d" % token
            for token, word in words.items()
        ]
        self._texts = Texts(written, sessions, load.seed) if words else None
        self._tags = {
            lap: lap_tag(load.seed, lap, target.cache_is_reset).encode()
            for lap in {each.lap for each in sessions}
        }
        said = {m for each in sessions for turn in each.turns for m in turn.messages}
        self._escaped = {text: _escaped(text) for text in {part for m in said for part in m}}

    def of(self, index: int) -> Generator[bytes, Answer, None]:
        """Yield the body of each turn of a session, and be sent the answer to each."""
        session, answer = self.sessions[index], None
        prompt: _Pieces = []
        for number, turn in enumerate(session.turns):
            carries = turn.reply is not None and not turn.messages
            if turn.messages:
                value = self._real_text(session, turn)
            else:
                if answer is None:
                    prompt = self._made_up(index, number, 0, turn.prompt_tokens - self.template[0])
                else:
                    prompt += self._carried_on(index, number, answer)
                value = self._enclosed(prompt)
            answered = yield self._body(session.adapter, value, turn.output_tokens, carries)
            answer = answered if carries else None

    def sample(self, word: str, turns: int) -> bytes:
        """Return the body of a conversation in which each message is `word`."""
        said = word.encode()
        again = [b'"},', _ASSISTANT, said, b'"},', _USER, said]
        return self._body(None, self._enclosed([said, *again * (turns - 1)]), 1, False)

    def _made_up(self, session: int, turn: int, start: int, count: int) -> _Pieces:
        assert self._texts is not None
        return list(self._texts.pieces(session, turn, start, start + max(count, 1)))

    def _carried_on(self, index: int, number: int, answer: Answer) -> _Pieces:
        """Return the previous turn's reply, and what this turn adds to the conversation."""
        before, turn = self.sessions[index].turns[number - 1 : number + 1]
        start = before.prompt_tokens + before.output_tokens
        reply = self._made_up(index, number, before.prompt_tokens, before.output_tokens)
        if not self.route.takes_messages:
            if len(answer.token_ids) == before.output_tokens:
                reply = [b",%d" * before.output_tokens % tuple(answer.token_ids)]
            count = turn.prompt_tokens - start
            return reply + (self._made_up(index, number, start, count) if count > 0 else [])
        # A reply's text may be read back as another number of tokens, which this makes up for.
        count = turn.prompt_tokens - answer.prompt_tokens - before.output_tokens - self.template[1]
        reply = [_escaped(answer.text)] if answer.text else reply
        new = self._made_up(index, number, start, count)
        return [b'"},', _ASSISTANT, *reply, b'"},', _USER, *new]

    def _enclosed(self, prompt: _Pieces) -> _Pieces:
        if self.route.takes_messages:
            return [b"[", _USER, *prompt, b'"}]']
        return [b"[", prompt[0][1:], *prompt[1:], b"]"]

    def _real_text(self, session: Session, turn: Turn) -> _Pieces:
        pieces: _Pieces = []
        for role, content in turn.messages:
            if self.route.takes_messages:
                opening = b'"},{"role":"' if pieces else b'[{"role":"'
                lead = opening + self._escaped[role] + b'","content":"'
            else:
                lead = b"\\n" if pieces else b'"'
            pieces += [lead, b"" if pieces else self._tags[session.lap], self._escaped[content]]
        return [*pieces, b'"}]' if self.route.takes_messages else b'"']

    def _body(self, adapter: str | None, prompt: _Pieces, tokens: int, carries: bool) -> bytes:
        route, fields = self.route, [self._heads[adapter]]
        if route.length_key:
            fields.append(b',"%s":%d' % (route.length_key, tokens))
            if carries and not route.takes_messages:
                fields.append(b',"return_token_ids":true')
        return b"".join([*fields, b',"%s":' % route.prompt_key, *prompt, b"}"])


def _head(model: str, route: Route, temperature: float) -> bytes:
    """Return the fields that all of a model's requests have, without the closing brace."""
    fields: dict[str, object] = {"model": model}
    if route.length_key:
        fields |= {"stream": True, "temperature": temperature, "ignore_eos": True, "stop": None}
        # A model past its end emits special tokens, and a later turn's history must hold them.
        fields["skip_special_tokens"] = False
    if route.counts_tokens:
        fields["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    return json.dumps(fields).encode()[:-1]


def _escaped(text: str) -> bytes:
    return json.dumps(text).encode()[1:-1]
