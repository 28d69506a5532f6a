import re

from PIL import Image


def test_the_demo_reaches_its_figures_and_draws_every_picture(command, backend, tmp_path):
    result = command("demo", "--backend", backend.name, "--output", tmp_path)
    assert (result.code, result.err) == (0, "")
    figures = {cells[0]: cells[1] for cells in map(re.compile(r"  +").split, result.out.splitlines()) if cells[1:]}
    assert float(figures["max(FPR, FNR), stochastic classifier"]) <= 0.414
    assert float(figures["XOR test accuracy"]) >= 0.99
    errors = [float(figure) for name, figure in figures.items() if "error" in name]
    assert len(errors) == 6
    assert max(errors) < 1e-8
    assert len(list(tmp_path.glob("*.png"))) == 9
    with Image.open(tmp_path / "xor-training.gif") as animation:
        assert animation.n_frames > 5
