"""An executor that computes nothing: it takes the card's time and answers with random tokens."""

import hashlib
import random
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from vllm import envs
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.logger import init_logger
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes

from tests.emulated.card import GIB
from tests.emulated.plugin.deployment import deployment_of, kv_dtype
from tests.emulated.plugin.devices import Devices
from tests.emulated.plugin.platform import CARD

# Under vLLM's own logger, so that lines have its form. They are worded as a CUDA worker's are.
logger = init_logger("vllm.emulated")

_ORDINARY_TOKENS = range(1000, 20_000)
_SPARE_BYTES = GIB
"""What the extensible cache leaves free."""


class EmulatedExecutor(Executor):
    """It stands for all of an engine's workers. `_worker_NAME` answers their call of NAME."""

    supports_pp = True

    def _init_executor(self):
        self._deployment = deployment_of(self.vllm_config)
        self._devices = Devices(self._deployment.gpus, self.parallel_config.data_parallel_index)
        self._speed = random.gauss(1, CARD.launch_noise)
        self._lengths = {}
        self._stream = ThreadPoolExecutor(1)
        self._last_step = None
        self._load_weights()
        self._compile_seconds = self._compile()

    @classmethod
    def supports_async_scheduling(cls):
        return True

    def check_health(self):
        pass

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        handler = getattr(self, f"_worker_{method}", None)
        answers = [handler(*args) if handler else None]
        if not non_block:
            return answers
        future = Future()
        future.set_result(answers)
        return future

    def execute_model(self, scheduler_output, non_block=False):
        for name in scheduler_output.finished_req_ids:
            self._lengths.pop(name, None)
        running = scheduler_output.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for request in scheduler_output.scheduled_new_reqs:
            self._lengths[request.req_id] = len(request.prefill_token_ids)
            computed[request.req_id] = request.num_computed_tokens
        work = {
            name: (computed[name], now)
            for name, now in scheduler_output.num_scheduled_tokens.items()
        }
        # A request gets a token once its whole prompt is computed.
        tokens = [
            [random.choice(_ORDINARY_TOKENS)] if before + now >= self._lengths[name] else []
            for name, (before, now) in work.items()
        ]
        output = ModelRunnerOutput(req_ids=list(work), sampled_token_ids=tokens)
        self._last_step = self._stream.submit(_at, self._occupy(list(work.values())), output)
        return self.sample_tokens(None, non_block)

    def sample_tokens(self, grammar_output, non_block=False):
        return self._last_step if non_block else self._last_step.result()

    def _occupy(self, work):
        seconds = CARD.step_seconds(self._deployment, work) if work else 0.0
        return self._devices.occupy(seconds * self._speed * random.gauss(1, CARD.step_noise))

    def _load_weights(self):
        size = self._deployment.weights_per_gpu
        if size > CARD.usable_bytes:
            raise RuntimeError(f"CUDA out of memory. The weights need {size / GIB:.2f} GiB.")
        seconds = size / CARD.load_bytes_per_second
        time.sleep(seconds)
        self._devices.hold(size)
        logger.info("Model loading took %.2f GiB memory and %.6f seconds", size / GIB, seconds)

    def _compile(self):
        """Quick only if the cache has an entry under the key that vLLM itself computes."""
        if self.model_config.enforce_eager:
            return 0.0
        key = hashlib.sha256(repr(aot_compile_hash_factors(self.vllm_config)).encode()).hexdigest()
        rank = f"rank_0_{self.parallel_config.data_parallel_index}"
        entry = Path(envs.VLLM_CACHE_ROOT, "torch_compile_cache", "emulated", key, rank)
        warm = entry.exists()
        seconds = CARD.warm_compile_seconds if warm else CARD.cold_compile_seconds
        time.sleep(seconds)
        entry.mkdir(parents=True, exist_ok=True)
        logger.info("The compile cache was %s: %s", "warm" if warm else "cold", entry)
        return seconds

    def _taken_bytes(self):
        return self._deployment.weights_per_gpu + CARD.working_bytes(self._deployment)

    def _worker_get_supported_tasks(self):
        return ("generate",)

    def _worker_get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def _worker_get_kv_cache_layer_configs(self):
        model, parallel = self.model_config, self.parallel_config
        layer = FullAttentionManager.layer_config(
            AttentionSpec(
                block_size=self.cache_config.block_size,
                num_kv_heads=model.get_num_kv_heads(parallel),
                head_size=model.get_head_size(),
                dtype=kv_dtype(self.vllm_config),
            )
        )
        return {f"model.layers.{n}.attn": layer for n in range(model.get_num_layers(parallel))}

    def _worker_determine_available_memory(self):
        cache = self.cache_config
        allowed = CARD.usable_bytes * cache.resolved_gpu_memory_utilization
        if cache.enable_extensible_kv_cache:
            allowed = min(allowed, CARD.usable_bytes - _SPARE_BYTES)
        self._cache_bytes = cache.kv_cache_memory_bytes or int(allowed - self._taken_bytes())
        logger.info("Available KV cache memory: %.2f GiB", self._cache_bytes / GIB)
        return self._cache_bytes

    def _worker_compile_or_warm_up_model(self):
        time.sleep(CARD.capture_seconds if self._deployment.graph_tokens else 0)
        self._devices.hold(self._taken_bytes() + self._cache_bytes)
        return CompilationTimes(self._compile_seconds, 0.0)

    def _worker_extend_kv_cache(self, blocks):
        size = blocks * self.cache_config.block_size * self._deployment.kv_bytes_per_token
        logger.info("Extended KV cache to %d blocks (%.2f GiB).", blocks, size / GIB)

    def _worker_execute_dummy_batch(self):
        """An idle engine of a data-parallel expert model keeps step with the busy ones."""
        _at(self._occupy([(0, 1)]), None)


def _at(moment, value):
    time.sleep(max(0.0, moment - time.monotonic()))
    return value
