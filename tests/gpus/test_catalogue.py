import pytest

from optiserve.gpus.catalogue import CARDS, card_of, find_card
from optiserve.records.errors import InputError
from optiserve.records.machine import Gpu


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("h100_sxm", "H100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("h100-pcie-80gb", "H100 PCIe"),
        ("NVIDIA H100 NVL", "H100 NVL"),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
        ("a100-40", "A100 40GB"),
        ("A10080GB", "A100 80GB"),
        ("a100", "A100 80GB"),
        ("NVIDIA A100 80GB PCIe", "A100 80GB PCIe"),
        ("a-10g", "A10G"),
        ("NVIDIA A10", "A10"),
        ("l4 24gb", "L4"),
        ("l40s", "L40S"),
        ("Tesla T4", "T4"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("a6000", "RTX A6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000"),
        ("rtxpro6000", "RTX PRO 6000"),
        ("H200 141GB", "H200"),
        ("NVIDIA B300 SXM6 AC", "B300"),
    ],
)
def test_spellings(spelling, name):
    assert find_card(spelling).name == name


def test_every_card_is_found_by_its_own_name():
    assert {name: find_card(name) for name in CARDS} == CARDS


@pytest.mark.parametrize("name", ["H1000", "A100 20GB", "RTX 4090 Laptop GPU", "", "L41"])
def test_a_near_miss_is_not_taken_for_another_card(name):
    with pytest.raises(InputError, match="H100, "):
        find_card(name)


def test_the_driver_wins_over_the_name():
    whole = card_of(Gpu(0, "u", "NVIDIA H100 80GB HBM3", 79.65, 79.19, nvlink=True))
    assert whole == CARDS["H100"]
    part = card_of(Gpu(0, "u", "NVIDIA H100 80GB HBM3", 19.6, 19.6))
    assert part.memory_gib < 19.6
    assert not part.nvlink
    assert part.link < whole.link


def test_a_device_outside_the_catalogue_keeps_its_memory():
    card = card_of(Gpu(0, "u", "NVIDIA Z9", 64.0, 64.0))
    assert not card.catalogued
    assert 63 < card.memory_gib < 64
