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
@pytest.mark.parametrize("stages", ["1", "2"])
def test_chained_stages_match_transformers_on_the_fast_kernels(device, dtype, stages, capsys):
    assert chained.main([*SMALL, "--device", device, "--dtype", dtype, "--stages", stages]) == 0
    assert "exact=True" in (out := capsys.readouterr().out) and "Note:" not in out
