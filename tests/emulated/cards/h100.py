"""Like an H100 SXM, and the default."""

from tests.emulated.card import Card

CARD = Card(
    name="NVIDIA H100 80GB HBM3",
    memory_mib=81_559,
    capability=(9, 0),
    nvlinks=18,
    watts=700,
    bytes_per_second=2.6e12,
    flops=620e12,
    link_bytes_per_second=300e9,
)
