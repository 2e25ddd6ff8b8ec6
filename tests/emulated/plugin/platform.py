"""What vLLM asks about its hardware, answered for the card that EMULATED_CARD names."""

import os

import torch
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

from tests.emulated.card import load_card

CARD = load_card(os.environ.get("EMULATED_CARD", "h100"))


class EmulatedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "emulated"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    device_control_env_var = "CUDA_VISIBLE_DEVICES"

    @property
    def supported_dtypes(self):
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def import_kernels(cls):
        """The wheel's kernels need CUDA, and nothing calls them."""

    @classmethod
    def get_device_name(cls, device_id=0):
        return CARD.name

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return CARD.usable_bytes

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(*CARD.capability)

    @classmethod
    def support_static_graph_mode(cls):
        """So that vLLM itself works out which batch sizes get a CUDA graph."""
        return True

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        executor = f"{__package__}.executor.EmulatedExecutor"
        vllm_config.parallel_config.distributed_executor_backend = executor
        # vLLM keeps the extensible cache for CUDA, where it is the default.
        cache = vllm_config.cache_config
        assert hasattr(cache, "_extensible_kv_cache_resolved"), "this vLLM settles it otherwise"
        if cache.enable_extensible_kv_cache is None:
            sized = cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override
            cache.enable_extensible_kv_cache = not sized
        cache._extensible_kv_cache_resolved = True
