"""Official vLLM on an emulated GPU: the everyday test bed for contracts and timing.

The wheel's own parser, API servers, tokenizer, scheduler, block manager, prefix cache, logs and
metrics run. A platform plug-in replaces only the part that would compute: its executor waits for
as long as a card module says that a step takes, and answers with random tokens. A stand-in for
NVIDIA's management library shows the same cards to the real `pynvml`.

    make emulated-gpu                                  # once; makes .venv-emulated
    .venv/bin/python -m tests.emulated optiserve study chat.yaml
    .venv/bin/python -m tests.emulated --card l40s --count 2 vllm serve Qwen/Qwen3-8B -tp 2 \
        --host 127.0.0.1

In a test, `machine.environment(folder, card, count)` gives the variables of such a machine.
`card` is a module of `cards/`, or the dotted name of any module that has a `CARD`.

The machine is offline, and its Hub cache holds `Qwen/Qwen3-8B` and `Qwen/Qwen3-4B`, each with its
dimensions, a small tokenizer and no weights. Any other model is a folder with a `config.json` and
a tokenizer of 20,000 tokens or more.

Not emulated: the meaning of tokens, log-probabilities, speculation, LoRA, sliding-window and
hybrid attention, and worker processes (one engine process stands for all of its GPUs). Nothing
here imports optiserve, so the product's step-time model is never judged by its own figures.
"""
