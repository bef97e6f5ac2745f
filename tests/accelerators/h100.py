"""Compiles a step for H100s with XLA's GPU compiler, which needs the CUDA plugin but no GPU."""

import functools
import importlib.util
import math
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from accelerators.steps import BLOCK_BYTES
from jax.experimental import topologies

DESCRIPTION = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 l2_cache_size: 52428800
  memory_bandwidth: 3352320000000 device_memory_size: 84929347584
  cuda_compute_capability { major: 9 } driver_version: "13.0.0"
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 29 } runtime_version { major: 13 }
"""
# Instructions that launch nothing.
NO_LAUNCH_OPCODES = r"parameter|constant|(get-)?tuple.*|bitcast|opt-barrier|partition-id|.*-done"
# Arrays of ids and the pooled rows come on top of full [N, D] blocks.
BLOCK_TOLERANCE = 0.15

requires_cuda_plugin = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin") or jax.__version_info__ < (0, 11),
    reason="needs the CUDA plugin of JAX 0.11 or later",
)


@functools.cache
def get_devices():
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=DESCRIPTION, topology="1x1x4"
    )
    return topology.devices


def make_mesh(count, axis_type=jax.sharding.AxisType.Auto):
    return jax.sharding.Mesh(np.array(get_devices()[:count]), ("devices",), axis_types=(axis_type,))


class Compiled(NamedTuple):
    launches: list[str]  # Instructions. A library call may start several kernels.
    temporary_bytes: int
    dynamic_controls: list[str]  # Conditionals, and loops of unknown length.
    synchronizations: list[str]  # Those of them that synchronize with the host.
    unhinted_scatters: list[str]
    text: str


def find_graph_instructions(dump):
    """The instructions that XLA has put into a CUDA graph, which needs no host."""
    (sequence,) = dump.glob("*.thunk_sequence_after_thunk_passes.txt")
    (metadata,) = dump.glob("*.thunk_metadata.txt")
    pairs = re.findall(r'annotation: "(.*)"\s+thunk_id: (\d+)', metadata.read_text())
    names, instructions, graph_depth = (
        {int(thunk_id): name for name, thunk_id in pairs},
        set(),
        math.inf,
    )
    for indent, thunk_id, axis_type in re.findall(r"^( *)(\d+): (\w+)", sequence.read_text(), re.M):
        if len(indent) > graph_depth:
            instructions.add(names.get(int(thunk_id)))
        else:
            graph_depth = len(indent) if axis_type == "kCommandBuffer" else math.inf
    return instructions


def compile_step(step, *shapes, **options):
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*shapes)
    with tempfile.TemporaryDirectory() as dump:
        compiled = lowered.compile({"xla_dump_to": dump, **options})
        in_graphs = find_graph_instructions(Path(dump))
    text = compiled.as_text()
    lines = [re.sub(r", metadata=\{.*?\}", "", line.strip()) for line in text.splitlines()]
    entry = next(n for n, line in enumerate(lines) if line.startswith("ENTRY"))

    def get_opcode(line):
        match = re.search(r"[\]})] ([a-z][\w-]*)\(", line)
        return match[1] if match and " = " in line else "parameter"

    control = [x for x in lines if get_opcode(x) in ("while", "conditional")]
    decisions = [x for x in control if "known_trip_count" not in x]
    return Compiled(
        [
            line
            for line in lines[entry:]
            if not re.fullmatch(NO_LAUNCH_OPCODES, get_opcode(line))
            and "AllocateBuffer" not in line
        ],
        compiled.memory_analysis().temp_size_in_bytes,
        decisions,
        [x for x in decisions if re.search(r"%(\S+) =", x)[1] not in in_graphs],
        [
            x
            for x in lines
            if get_opcode(x) == "scatter" and not re.search(r"(sorted|unique_indices)=true", x)
        ],
        text,
    )


def check_step(name, step, blocks, launches, dynamic_controls=0, synchronizations=0, **options):
    """Compile `step`, print its figures, and assert that none exceeds its bound."""
    compiled = compile_step(*step, **options)
    temporaries = compiled.temporary_bytes / BLOCK_BYTES
    counts = len(compiled.launches), len(compiled.synchronizations)
    print(f"\n| {name} | {temporaries:.2f} | {counts[0]} | {counts[1]} |", end=" ")
    assert temporaries <= blocks + BLOCK_TOLERANCE
    assert len(compiled.launches) <= launches
    assert len(compiled.dynamic_controls) <= dynamic_controls
    assert len(compiled.synchronizations) <= synchronizations
    assert not compiled.unhinted_scatters
