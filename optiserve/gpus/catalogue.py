"""NVIDIA cards by name: the memory that CUDA sees, and the datasheet's rates."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from optiserve.records.errors import InputError
from optiserve.records.machine import Gpu

GIB = 2**30
PRECISIONS = ("16bit", "fp8", "int8", "fp4")
CUDA_RESERVED_GIB = 0.5
"""About how much less memory CUDA reports than NVML does."""


@dataclass(frozen=True)
class Card:
    """One model of GPU."""

    name: str
    memory_gib: float
    """The total as CUDA reports it, of which `gpu-memory-utilization` is a fraction."""
    bandwidth: float
    """The speed of its memory, in bytes a second."""
    rates: Mapping[str, float]
    """The operations a second without sparsity, in each of `PRECISIONS` that it has units for."""
    link: float
    """The speed to a neighbouring GPU, in bytes a second in one direction."""
    nvlink: bool
    capability: float
    """The CUDA compute capability, such as 8.9."""
    catalogued: bool = True
    """This is False for a device outside the catalogue, whose rates are placeholders."""

    def flops(self, precision: str = "16bit") -> float:
        """Return the rate in a precision, or the 16-bit rate if the card has no units for it."""
        return self.rates.get(precision, self.rates["16bit"])


_PCIE_4, _PCIE_5 = 32e9, 64e9
_NVML_EXCESS_GIB = -0.05, 1.0
"""The range by which NVML's total exceeds the catalogue's on a whole card."""
_SOLD_SHARE = 0.88, 1.03
"""The range of the GiB that CUDA sees over the round number of GB in a card's name."""

# name, GiB, memory GB/s, TFLOPS (16-bit, FP8, INT8, FP4), link GB/s, compute capability.
# GeForce rates are those with 32-bit accumulation. A link faster than PCIe is NVLink.
_DATASHEETS = (
    ("T4", 14.56, 320, (65, 0, 130, 0), 16, 7.5),
    ("L4", 22.04, 300, (121, 242, 242, 0), 32, 8.9),
    ("A10", 22.06, 600, (125, 0, 250, 0), 32, 8.6),
    ("A10G", 22.06, 600, (70, 0, 140, 0), 32, 8.6),
    ("A30", 23.6, 933, (165, 0, 330, 0), 32, 8.0),
    ("A40", 44.4, 696, (150, 0, 299, 0), 32, 8.6),
    ("L40", 44.39, 864, (181, 362, 362, 0), 32, 8.9),
    ("L40S", 44.39, 864, (362, 733, 733, 0), 32, 8.9),
    ("RTX 3090", 23.57, 936, (71, 0, 284, 0), 32, 8.6),
    ("RTX 4090", 23.52, 1008, (165, 330, 661, 0), 32, 8.9),
    ("RTX 5090", 31.36, 1792, (210, 419, 838, 1676), 64, 12.0),
    ("RTX A6000", 47.4, 768, (155, 0, 310, 0), 32, 8.6),
    ("RTX 6000 Ada", 47.4, 960, (364, 728, 728, 0), 32, 8.9),
    ("RTX PRO 6000", 94.97, 1792, (468, 936, 936, 1871), 64, 12.0),
    ("A100 40GB", 39.49, 1555, (312, 0, 624, 0), 300, 8.0),
    ("A100 40GB PCIe", 39.49, 1555, (312, 0, 624, 0), 32, 8.0),
    ("A100 80GB", 79.25, 2039, (312, 0, 624, 0), 300, 8.0),
    ("A100 80GB PCIe", 79.25, 1935, (312, 0, 624, 0), 32, 8.0),
    ("H100", 79.19, 3350, (989.5, 1979, 1979, 0), 450, 9.0),
    ("H100 PCIe", 79.19, 2000, (756, 1513, 1513, 0), 64, 9.0),
    ("H100 NVL", 93.1, 3900, (835, 1671, 1671, 0), 300, 9.0),
    ("H200", 139.8, 4800, (989.5, 1979, 1979, 0), 450, 9.0),
    ("H200 NVL", 139.8, 4800, (835, 1671, 1671, 0), 450, 9.0),
    ("B200", 178.35, 7700, (2250, 4500, 4500, 9000), 900, 10.0),
    ("GB200", 184.0, 8000, (2500, 5000, 5000, 10000), 900, 10.0),
    ("B300", 267.69, 7750, (2250, 4500, 153, 14000), 900, 10.3),
    ("GB300", 276.6, 8000, (2500, 5000, 165, 15000), 900, 10.3),
)

CARDS = {
    name: Card(
        name=name,
        memory_gib=gib,
        bandwidth=bandwidth * 1e9,
        rates={unit: rate * 1e12 for unit, rate in zip(PRECISIONS, tflops, strict=True) if rate},
        link=link * 1e9,
        nvlink=link * 1e9 > _PCIE_5,
        capability=capability,
    )
    for name, gib, bandwidth, tflops, link, capability in _DATASHEETS
}

# Words that drivers and vendors add, and that tell no two cards of the catalogue apart.
_NOISE = re.compile(
    r"nvidia|geforce|tesla|rtx|[dh]gx|sxm[2-7]?(?![0-9])|sxm|hbm[234]e?|blackwell|server|"
    r"workstation|max.?q|edition|generation|nvlink|\bac\b"
)
_SIZE = re.compile(r"(?<!\d)(\d{2,3})\s?gi?b?(?![a-z0-9])")


def find_card(name: str) -> Card:
    """Return the card that `name` means in any spelling: `h100_sxm`, `NVIDIA A100-SXM4-40GB`.

    A bare `A100` is the 80 GB one. Raises `InputError` for a name that it does not know.
    """
    if card := _match(name):
        return card
    near = difflib.get_close_matches(name.upper(), CARDS, n=1)
    hint = f" Did you mean {near[0]}?" if near else ""
    raise InputError(
        f"No GPU called {name!r} is in the catalogue.{hint}\nIt holds: {', '.join(CARDS)}."
    )


def card_of(gpu: Gpu) -> Card:
    """Return a device's card. What the driver says of memory and NVLink wins over the name."""
    card = _match(gpu.name) or replace(CARDS["L40S"], name=gpu.name, catalogued=False)
    # A MIG slice or a card with ECC off has another size than its name suggests.
    least, most = _NVML_EXCESS_GIB
    if not card.catalogued or not least <= gpu.memory_total_gib - card.memory_gib <= most:
        card = replace(card, memory_gib=gpu.memory_total_gib - CUDA_RESERVED_GIB)
    if card.nvlink and not gpu.nvlink:
        return replace(card, nvlink=False, link=_PCIE_5 if card.capability >= 9 else _PCIE_4)
    return replace(card, nvlink=gpu.nvlink)


def _match(name: str) -> Card | None:
    chip, size, pcie = _parts(name)
    cards = [card for card in CARDS.values() if _parts(card.name)[0] == chip]
    if size is not None:
        least, most = _SOLD_SHARE
        cards = [card for card in cards if least <= card.memory_gib / size <= most]
    return max(cards, key=lambda c: (_parts(c.name)[2] == pcie, c.memory_gib), default=None)


def _parts(name: str) -> tuple[str, int | None, bool]:
    """Return the chip, the stated size in GB and whether it is the PCIe board."""
    text = _NOISE.sub(" ", re.sub(r"[-_/()]", " ", name.lower())).strip()
    pcie = bool(re.search(r"pci ?e", text))
    text = re.sub(r"pci ?e", " ", text)
    text = re.sub(r"^([abh][123]00) ?(\d{2,3})(?: ?gi?b?)?(?= |$)", r"\1 \2gb", text)
    sizes = [size for size in _SIZE.finditer(text) if " " in text[: size.start()][-1:]]
    if sizes and len(text[: sizes[0].start()].strip()) > 1:
        chip = text[: sizes[0].start()] + text[sizes[0].end() :]
        return chip.replace(" ", ""), int(sizes[0][1]), pcie
    return text.replace(" ", ""), None, pcie
