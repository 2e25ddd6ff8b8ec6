"""How the stand-in streams a reply: as vLLM does, or as STANDIN_STREAM asks."""

import os

from tests.standin.model import TOKENS


class Chunks:
    """The events of one streamed reply. The package's docstring lists the styles."""

    def __init__(self, ask, total):
        self.ask, self.total = ask, total
        self.style = dict(
            word.partition("=")[::2] for word in os.environ.get("STANDIN_STREAM", "").split()
        )
        options = {} if "plain" in self.style else ask.body
        self.counts = (options.get("stream_options") or {}).get("continuous_usage_stats")
        self.gives_ids = options.get("return_token_ids")
        start, _, stop = self.style.get("text", f"0:{total}").partition(":")
        self.with_text = range(int(start), int(stop))

    def before_prefill(self):
        return self.opening() if "early_role" in self.style else []

    def of_token(self, index, event):
        """What is sent for the token at `index`, given its event in the simplest form."""
        events = self.opening() if index == 0 and "early_role" not in self.style else []
        choice, is_last = event["choices"][0], index == self.total - 1
        text = choice.pop("delta")["content"] if self.ask.chat else choice["text"]
        token, text = text, text if index in self.with_text else ""
        is_withheld = not text and "withhold" in self.style
        if is_withheld and not is_last and not self.gives_ids:
            return events
        if not self.ask.chat:
            choice["text"] = text
        else:
            choice["delta"] = {} if is_withheld else self.delta(text)
        if self.gives_ids:
            choice["token_ids"] = [TOKENS.index(token)]
            if index == 0 and not self.ask.chat:
                choice["prompt_token_ids"] = list(map(ord, self.ask.prompt))
        if is_last:
            choice["finish_reason"] = "length" if self.total == self.ask.max_tokens else "stop"
        return [*events, self.counted(event, index + 1)]

    def opening(self):
        choice = {"index": 0, "delta": {"role": "assistant", "content": ""}}
        return [self.counted({"choices": [choice]}, 0)] if self.ask.chat else []

    def delta(self, text):
        field = self.style.get("field", "content")
        if field == "tool_calls":
            return {field: [{"index": 0, "function": {"arguments": text}}] if text else []}
        return {field: text}

    def counted(self, event, count):
        usage = {"prompt_tokens": len(self.ask.prompt), "completion_tokens": count}
        return {**event, "usage": usage} if self.counts else event
