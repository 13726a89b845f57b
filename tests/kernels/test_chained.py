import pytest

from benchmarks import chained

SMALL = ["--size", "tiny", "--requests", "1", "3", "--context", "20", "--steps", "2"]


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", "bfloat16"),
        pytest.param("cuda:0", "bfloat16", marks=pytest.mark.gpu),
        pytest.param("cuda:0", "float16", marks=pytest.mark.gpu),
    ],
)
def test_chained_stages_match_transformers_on_the_fast_kernels(device, dtype, capsys):
    assert chained.main([*SMALL, "--device", device, "--dtype", dtype]) == 0
    assert capsys.readouterr().out.startswith("tiny in")  # a fallback's note would come first
