"""The sweep over tiles runs, so that a card's time is not spent on mending it."""

from benchmarks.gpu import tiles


def test_the_sweep_names_a_tile_for_every_kernel(monkeypatch, capsys):
    monkeypatch.setattr(tiles, "ROWS", [1])
    monkeypatch.setattr(tiles, "LINEAR_CANDIDATES", tiles.LINEAR_CANDIDATES[-10:])
    monkeypatch.setattr(tiles, "ATTENTION_CANDIDATES", tiles.ATTENTION_CANDIDATES[:1])
    monkeypatch.setattr(tiles, "ATTENTION_PROBLEMS", [(2, 3, 20)])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 16}
    for kind in tiles.KINDS:
        tiles.sweep(kind, sizes | {"num_attention_heads": 2, "num_key_value_heads": 1})
    printed = capsys.readouterr().out
    assert printed.count("To keep") == len(tiles.SCHEMES) and printed.count("| AttentionTile(") == 2
