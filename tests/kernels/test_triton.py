"""The Triton kernel without a GPU: run by Triton's interpreter, and compiled for real devices."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

INTERPRETED = """
import torch
from rayresume.kernels.cuda import attention as cuda_attention
from rayresume.kernels import checks
from tests.kernels.cases import CASES, computed, expected

for name, dtype in [*((name, torch.float32) for name in CASES), ("cap and sinks", torch.float16)]:
    got = computed(cuda_attention.attend, CASES[name]._replace(lengths=(70, 3)), 0, dtype, steps=(1, 33, 36))
    wanted = expected(CASES[name]._replace(lengths=(70, 3)), dtype)
    torch.testing.assert_close(got.double(), wanted, rtol=0, atol=checks.TOLERANCE[dtype], msg=name)
print("agreed")
"""


def test_it_is_right_in_the_interpreter():
    # Triton chooses between the interpreter and the compiler when it is first imported.
    environment, root = os.environ | {"TRITON_INTERPRET": "1"}, Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", INTERPRETED], env=environment, cwd=root, capture_output=True, text=True
    )
    assert done.stdout.strip() == "agreed", done.stderr[-3000:]


def compiled(kernel, architecture, types, constants):
    """Arguments that are not named are 32-bit integers. Pointers are aligned, as torch's are."""
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] == "*"}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    return triton.compile(source, target=target, options={"num_stages": 2, "enable_fp_fusion": True})


@pytest.mark.parametrize(
    ("architecture", "dtype", "sizes", "pairs", "options"),
    [
        (80, "bf16", (128, 128), 4, False),
        (90, "fp16", (64, 64), 96, True),
        pytest.param(80, "bf16", (256, 256), 96, True, marks=pytest.mark.slow),
        pytest.param(90, "bf16", (192, 128), 96, False, marks=pytest.mark.slow),
        pytest.param(80, "fp32", (128, 128), 96, False, marks=pytest.mark.slow),
    ],
)
def test_it_compiles(architecture, dtype, sizes, pairs, options):
    from rayresume.kernels.cuda.attention import attend_kernel, block_sizes, store_kernel

    types = dict.fromkeys(("keys", "values", "q", "k", "v", "out", "sinks"), f"*{dtype}")
    types |= dict.fromkeys(("tiles", "tables", "slots"), "*i64") | {"scale": "fp32", "softcap": "fp32"}
    constants = block_sizes(*sizes, int(dtype[2:]) // 8, pairs) | ({} if options else {"softcap": None, "sinks": None})
    attention = compiled(attend_kernel, architecture, types, constants)
    assert attention.asm["cubin"]
    assert f"sm_{architecture}" in attention.asm["ptx"]
    assert ("mma" in attention.asm["ptx"]) == (dtype != "fp32")
    assert attention.metadata.shared <= 99 * 1024  # what the smallest of these devices has
    assert compiled(store_kernel, architecture, types, {"KEY": sizes[0], "VALUE": sizes[1]}).asm["cubin"]
