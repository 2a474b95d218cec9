"""Reading compiled code, with the tools that come with Triton."""

import re
import subprocess
from pathlib import Path

import triton


def dump_cubin(section, cubin):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    environment = {"PATH": str(tool.parent)}  # it calls the disassembler beside it
    command = [tool, f"--dump-{section}", cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout


def find_register_operands(sass):
    """The registers that a Hopper product takes its first operand from, instead of from shared memory.

    A product runs on after it is issued. With no such operand, no later load can overwrite what it reads.
    """
    products = re.findall(r"GMMA\S* R\d+, (?:(R\d+), )?gdesc", sass)
    assert len(products) == sass.count("GMMA"), "a product is written in a way that this cannot read"
    return sorted(set(products) - {""})
