"""Like an L40S: slower memory, less of it, smaller tiles, and PCIe between cards."""

from tests.emulated.card import Card

CARD = Card(
    name="NVIDIA L40S",
    memory_mib=46_068,
    capability=(8, 9),
    nvlinks=0,
    watts=350,
    bytes_per_second=730e9,
    flops=210e12,
    link_bytes_per_second=20e9,
    tile=64,
    all_reduce_latency=30e-6,
    driver_mib=610,
)
