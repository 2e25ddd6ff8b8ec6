"""CPU seconds that redacting a 200 MB server log takes: `python -m benchmarks.redaction`."""

import time

from optiserve.config.secrets import Redactor

LOG_BYTES = 200_000_000
BLOCK_BYTES = 64_000
SECRETS = [f"a-known-secret-{number}" for number in range(8)]
PREFIX = "(APIServer pid=4711) INFO 12-25 10:00:00 [loggers.py:310] "
LINES = {
    "access": '(APIServer pid=4711) INFO: 127.0.0.1:51234 - "POST /v1/completions HTTP/1.1" 200 OK',
    "throughput": f"{PREFIX}Engine 000: Avg prompt throughput: 812.4 tokens/s, Avg generation "
    "throughput: 96.1 tokens/s, Running: 8 reqs, Waiting: 0 reqs, GPU KV cache usage: 3.1%",
    "request": f"{PREFIX}Received request cmpl-9f2c: params: SamplingParams(n=1, temperature=0.0, "
    "seed=None, stop=[], stop_token_ids=[151643], ignore_eos=True, max_tokens=16, min_tokens=0, "
    "thinking_token_budget=None, skip_special_tokens=True), prompt_token_ids: [9707, 11, 1879]",
    "long": PREFIX + "the key to a token is the path that passes it " * 1000,
    "known secret": f"{PREFIX}Connecting to the store with {SECRETS[0]} as the client",
}


def main() -> None:
    redactor = Redactor(SECRETS)
    for name, line in LINES.items():
        block = f"{line}\n" * (BLOCK_BYTES // len(line))
        started = time.process_time()
        for _ in range(LOG_BYTES // len(block)):
            redactor.text(block)
        print(f"{name:>12} lines: {time.process_time() - started:.2f} s")


if __name__ == "__main__":
    main()
