"""The part of `vllm serve`'s command line that the stand-in accepts."""

import argparse
import os
import re

TWO_WAY = """async-scheduling disable-custom-all-reduce disable-uvicorn-access-log enforce-eager
    enable-chunked-prefill enable-expert-parallel enable-log-requests enable-lora
    enable-prefix-caching enable-prompt-tokens-details trust-remote-code"""
PRESENCE_ONLY = "disable-log-stats headless"
LISTS = "api-key cudagraph-capture-sizes lora-modules served-model-name"
INTEGERS = """api-server-count block-size data-parallel-rpc-port data-parallel-size
    decode-context-parallel-size kv-cache-memory-bytes long-prefill-token-threshold master-port
    max-cudagraph-capture-size max-logprobs max-lora-rank max-loras max-model-len
    max-num-active-seqs max-num-batched-tokens max-num-seqs num-gpu-blocks-override
    pipeline-parallel-size port prefill-context-parallel-size seed stream-interval
    tensor-parallel-size"""
TEXTS = """attention-backend chat-template compilation-config cpu-offload-gb
    distributed-executor-backend download-dir dtype generation-config gpu-memory-utilization
    hf-overrides hf-token host kv-cache-dtype load-format model optimization-level
    performance-mode quantization revision scheduling-policy speculative-config tokenizer
    tokenizer-mode tokenizer-revision uvicorn-log-level"""
SHORT = {
    "compilation-config": "-cc",
    "data-parallel-size": "-dp",
    "pipeline-parallel-size": "-pp",
    "quantization": "-q",
    "speculative-config": "-sc",
    "tensor-parallel-size": "-tp",
}


def integer(text):
    scale = {"k": 1000, "K": 1024}.get(text[-1:])
    return -1 if text == "auto" else int(float(text[:-1]) * scale) if scale else int(text)


class PairedSwitch(argparse.BooleanOptionalAction):
    """From 0.33, `--enable-x` and `--disable-x` undo each other, and the help shows those two."""

    def __init__(self, option_strings, **options):
        super().__init__(option_strings, **options)
        self.name = option_strings[0]
        verb, _, feature = self.name[2:].partition("-")
        other = {"enable": "disable", "disable": "enable"}.get(verb)
        self.shown = [self.name, f"--{other}-{feature}"] if other else self.option_strings
        self.option_strings = list(dict.fromkeys([*self.option_strings, *self.shown]))

    def __call__(self, parser, namespace, values, option_string=None):
        setattr(namespace, self.dest, option_string == self.name)


def serve_parser():
    parser = argparse.ArgumentParser(
        prog="vllm serve", usage="vllm serve [model_tag] [options]", add_help=False
    )
    parser.add_argument("model_tag", nargs="?")
    removed = os.environ.get("STANDIN_REMOVED_FLAGS", "").split(",")
    paired = os.environ.get("STANDIN_VERSION", "0.35.0") >= "0.33"
    for names, how in (
        (TWO_WAY, {"action": PairedSwitch if paired else argparse.BooleanOptionalAction}),
        (PRESENCE_ONLY, {"action": "store_true", "default": None}),
        (LISTS, {"nargs": "+"}),
        (INTEGERS, {"type": integer}),
        (TEXTS, {}),
    ):
        for name in names.split():
            if name not in removed:
                short = [SHORT[name]] if name in SHORT else []
                about = "As in vLLM. (default: None)"
                action = parser.add_argument(f"--{name}", *short, help=about, **how)
                action.option_strings = getattr(action, "shown", action.option_strings)
    return parser


def parse(argv):
    """The flags that were given, by dashed name. A bad one ends the process with status 2."""
    # `--speculative-config.method ngram` counts as its flag.
    plain = [re.sub(r"^(--[\w-]+)\.[^=]*", r"\1", word) for word in argv]
    given = vars(serve_parser().parse_args(plain))
    return {name.replace("_", "-"): value for name, value in given.items() if value is not None}
