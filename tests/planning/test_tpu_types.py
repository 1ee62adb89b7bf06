"""The table of slice types."""

import pathlib
import subprocess
import sys

import pytest

from bertjax.errors import UserError
from bertjax.planning import machines, tpu_types


# The topologies are those of Google's v5p page and of MaxText's accelerator_to_spec_map.py.
@pytest.mark.parametrize(
    ("name", "topology", "hosts"),
    [
        ("v3-32", "4x4", 4),
        ("v4-8", "2x2x1", 1),
        ("v4-384", "4x4x12", 48),
        ("v4-1536", "8x8x12", 192),
        ("v5p-768", "4x8x12", 96),
        ("v5p-4608", "12x12x16", 576),
        ("v5p-8192", "16x16x16", 1024),
        ("v5p-12288", "16x16x24", 1536),
        ("V5e-8", "2x4", 1),
        ("v6e-16", "4x4", 4),
    ],
)
def test_plan_knows_the_slices_that_google_offers(name, topology, hosts):
    found = machines.describe_slice(name)
    assert (found.topology_name, found.hosts) == (topology, hosts)


@pytest.mark.parametrize("name", ["v4-24", "v3-16", "v4-192", "v5p-12416", "v6e-512", "v4", "v4-"])
def test_other_sizes_are_refused_with_the_ones_that_exist(name):
    with pytest.raises(UserError, match=f"comes as {name.partition('-')[0]}-"):
        machines.describe_slice(name)


def test_the_table_loads_with_no_package_installed():
    code = f"import {tpu_types.__name__} as table; print(table.parse('v4-384').chips)"
    root = pathlib.Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-S", "-E", "-c", code], cwd=root, text=True) == "192\n"
